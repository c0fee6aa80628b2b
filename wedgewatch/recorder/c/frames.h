/* Reads the interpreter's own frames. Since Python 3.11 the public API makes an object for each frame that it
 * shows, which would be a quarter of a stamp. A version that we haven't checked gets by with that API. */
#define Py_BUILD_CORE
#if PY_MINOR_VERSION >= 14 && PY_MINOR_VERSION <= 15 && __has_include("internal/pycore_interpframe.h")
#include "internal/pycore_interpframe.h"
#define READS_FRAMES 1
#elif PY_MINOR_VERSION >= 11 && PY_MINOR_VERSION <= 13 && __has_include("internal/pycore_frame.h")
#include "internal/pycore_frame.h"
#define READS_FRAMES 1
#else
#define READS_FRAMES 0
#endif
#undef Py_BUILD_CORE

#if READS_FRAMES
typedef _PyInterpreterFrame RawFrame;

#if PY_MINOR_VERSION >= 13
#define CURRENT_FRAME(thread) ((thread)->current_frame)
#define code_of(frame) _PyFrame_GetCode(frame)
#else
#define CURRENT_FRAME(thread) ((thread)->cframe->current_frame)
#define code_of(frame) ((frame)->f_code)
#endif

static bool frame_layout_checked;

/* As PyFrame_GetLasti counts. */
static int instruction_of(RawFrame *frame)
{
    return _PyInterpreterFrame_LASTI(frame) * (int)sizeof(_Py_CODEUNIT);
}

/* A wheel runs on other patch releases than it was built for. So no pointer in a frame is followed until one
 * frame has read the same both ways. */
static RARE void check_frame_layout(void)
{
    PyFrameObject *shown = frame_layout_checked ? NULL : PyEval_GetFrame();
    if (!shown)
        return;
    RawFrame *raw = CURRENT_FRAME(PyThreadState_Get());
    PyCodeObject *code = PyFrame_GetCode(shown);
    frame_layout_checked =
        raw->frame_obj == shown && code_of(raw) == code && instruction_of(raw) == PyFrame_GetLasti(shown);
    Py_DECREF(code);
}

/* Passes over the frames that the public API hides. */
static RawFrame *first_complete(RawFrame *frame)
{
    while (frame && _PyFrame_IsIncomplete(frame))
        frame = frame->previous;
    return frame;
}

static RawFrame *innermost_frame(void)
{
    return frame_layout_checked ? first_complete(CURRENT_FRAME(PyThreadState_Get())) : NULL;
}

static RawFrame *outer_frame(RawFrame *frame)
{
    return first_complete(frame->previous);
}
#endif
