"""Builds the parts in C. Where that fails, the install goes on and Python serves."""

from glob import glob

from setuptools import Extension, setup

stamp = Extension(
    "wedgewatch.recorder._stamp",
    sources=["wedgewatch/recorder/c/all.c"],
    depends=sorted(glob("wedgewatch/recorder/c/*.[ch]")),
    extra_compile_args=["-std=gnu11", "-O3", "-fvisibility=hidden", "-fno-plt"],
    optional=True,
)
isolation = Extension(
    "wedgewatch.recorder._isolation",
    sources=["wedgewatch/recorder/c/isolation.c"],
    extra_compile_args=["-std=gnu11", "-fvisibility=hidden", "-fno-plt"],
    optional=True,
)
columns = Extension(
    "wedgewatch.evidence._columns",
    sources=["wedgewatch/evidence/_columns.c"],
    extra_compile_args=["-std=gnu11", "-O3", "-fvisibility=hidden", "-fno-plt"],
    optional=True,
)
setup(ext_modules=[stamp, isolation, columns])
