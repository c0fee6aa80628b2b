/* Finds the program's own frame. names.py says what each place is called, and this remembers the answers. */
#include "stamp.h"

/* Since Python 3.11 the public API makes an object for each frame that it shows, which would be a quarter of a
 * stamp. So the versions that we have checked are read directly. Any other gets by with the public API. */
#define Py_BUILD_CORE
#if PY_MINOR_VERSION >= 14 && PY_MINOR_VERSION <= 15 && __has_include("internal/pycore_interpframe.h")
#include "internal/pycore_interpframe.h"
#define READS_FRAMES
#elif PY_MINOR_VERSION >= 11 && PY_MINOR_VERSION <= 13 && __has_include("internal/pycore_frame.h")
#include "internal/pycore_frame.h"
#define READS_FRAMES
#endif
#undef Py_BUILD_CORE

#if PY_MINOR_VERSION >= 13
#define INNERMOST(thread) ((thread)->current_frame)
#define CODE_OF(frame) _PyFrame_GetCode(frame)
#else
#define INNERMOST(thread) ((thread)->cframe->current_frame)
#define CODE_OF(frame) ((frame)->f_code)
#endif

enum { UNKNOWN_SITE = 0, FAILURE = -1, IN_LIBRARY = -2, NOT_CACHED = -3, PLACES_CACHED = 4096 };

/* It owns `code`, so that no other code object can come to have that address. */
typedef struct {
    PyCodeObject *code;
    int instruction, site;
} Place;

static Place places[PLACES_CACHED];
static PyObject *site_of_frame;

static Place *place_for(PyCodeObject *code, int instruction)
{
    return &places[scatter((uintptr_t)code + instruction, PLACES_CACHED)];
}

/* It runs no Python code and allocates nothing, so the frames stay as they are. */
static long cached_site(long skipped)
{
#ifdef READS_FRAMES
    for (_PyInterpreterFrame *frame = INNERMOST(PyThreadState_Get()); frame; frame = frame->previous) {
        if (_PyFrame_IsIncomplete(frame) || skipped-- > 0)
            continue;
        int instruction = _PyInterpreterFrame_LASTI(frame) * sizeof(_Py_CODEUNIT);
        const Place *place = place_for(CODE_OF(frame), instruction);
        if (place->code != CODE_OF(frame) || place->instruction != instruction)
            break;
        if (place->site != IN_LIBRARY)
            return place->site;
    }
#else
    (void)skipped;
#endif
    return NOT_CACHED;
}

static long ask_python(PyFrameObject *frame)
{
    if (!site_of_frame)
        return UNKNOWN_SITE;
    PyObject *function = Py_NewRef(site_of_frame);
    PyObject *answer = PyObject_CallOneArg(function, (PyObject *)frame);
    Py_DECREF(function);
    if (!answer)
        return FAILURE;
    long site = answer == Py_None ? IN_LIBRARY : (uint16_t)PyLong_AsLong(answer);
    Py_DECREF(answer);
    return PyErr_Occurred() ? FAILURE : site;
}

static long site_in(PyFrameObject *frame)
{
#if PY_VERSION_HEX >= 0x030B0000
    int instruction = PyFrame_GetLasti(frame);
#else
    int instruction = frame->f_lasti;
#endif
    PyCodeObject *code = PyFrame_GetCode(frame);
    Place *place = place_for(code, instruction);
    long site = place->site;
    if (place->code != code || place->instruction != instruction) {
        site = ask_python(frame);
        if (site != FAILURE) {
            place->instruction = instruction;
            place->site = site;
            Py_XSETREF(place->code, (PyCodeObject *)Py_NewRef(code));
        }
    }
    Py_DECREF(code);
    return site;
}

static RARE long learn_site(long skipped)
{
    PyFrameObject *frame = (PyFrameObject *)Py_XNewRef(PyEval_GetFrame());
    while (frame) {
        long site = skipped-- > 0 ? IN_LIBRARY : site_in(frame);
        if (site != IN_LIBRARY) {
            Py_DECREF(frame);
            return site;
        }
        Py_SETREF(frame, PyFrame_GetBack(frame));
    }
    return PyErr_Occurred() ? FAILURE : UNKNOWN_SITE;
}

/* The first site outside library code, or -1 with an exception. */
long find_site(long skipped)
{
    long site = cached_site(skipped);
    return site == NOT_CACHED ? learn_site(skipped) : site;
}

PyObject *caller_site(PyObject *Py_UNUSED(module), PyObject *depth)
{
    long frames = PyLong_AsLong(depth);
    if (frames == -1 && PyErr_Occurred())
        return NULL;
    long site = find_site(frames > 0 ? frames - 1 : 0); /* its twin in Python counts its own frame */
    return site < 0 ? NULL : PyLong_FromLong(site);
}

PyObject *name_sites_with(PyObject *Py_UNUSED(module), PyObject *function)
{
    Py_XSETREF(site_of_frame, Py_NewRef(function));
    for (int i = 0; i < PLACES_CACHED; i++)
        Py_CLEAR(places[i].code);
    Py_RETURN_NONE;
}
