/* Finds the program's own frame. names.py says what each place is called, and this remembers the answers. */
#include "stamp.h"

#include "frames.h"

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

#if READS_FRAMES
/* It runs no Python code and allocates nothing, so the frames stay as they are. */
static long cached_site(long skipped)
{
    for (RawFrame *frame = innermost_frame(); frame; frame = outer_frame(frame)) {
        if (skipped-- > 0)
            continue;
        const Place *place = place_for(code_of(frame), instruction_of(frame));
        if (place->code != code_of(frame) || place->instruction != instruction_of(frame))
            break;
        if (place->site != IN_LIBRARY)
            return place->site;
    }
    return NOT_CACHED;
}
#endif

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

static APART long site_from_frame_objects(long skipped)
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
#if READS_FRAMES
    long site = cached_site(skipped);
    if (site != NOT_CACHED)
        return site;
    check_frame_layout();
#endif
    return site_from_frame_objects(skipped);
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
