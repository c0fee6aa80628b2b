"""Builds the stamp in C. Where that fails, the install goes on and the Python stamp serves."""

from glob import glob

from setuptools import Extension, setup

stamp = Extension(
    "wedgewatch.recorder._stamp",
    sources=["wedgewatch/recorder/c/all.c"],
    depends=sorted(glob("wedgewatch/recorder/c/*.[ch]")),
    extra_compile_args=["-std=gnu11", "-O3", "-fvisibility=hidden", "-fno-plt"],
    optional=True,
)
setup(ext_modules=[stamp])
