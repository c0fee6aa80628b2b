/* The hooks on a group's methods and on the later `wait()`. Twins of torch_calls.py and torch_waits.py. */
#include "stamp.h"

enum { FLAGS_AT = 6, TAG_AT = 16 }; /* in a record's middle */

/* torch has raised. Tells `helper`, and lets the exception go on. */
static RARE void report_error(Writer *writer, Hook *hook, const char *helper, const Ticket *ticket)
{
    if (writer != active_writer)
        return;
    PyObject *error = take_error();
    PyObject *result = call_helper(hook, helper, "(NKO)", ticket_as_tuple(ticket),
                                   (unsigned long long)ticket->record.nbytes, error);
    Py_XDECREF(result);
    raise_again(error, !result);
}

/* pybind looks at the calling frame to tell an override from a call of the base method. So an instance of a
 * subclass written in Python, which has another destructor, needs the Python stamp's frame. */
static bool is_plain_instance(Hook *hook, PyObject *object)
{
    return PyObject_TypeCheck(object, hook->owner) && Py_TYPE(object)->tp_dealloc == hook->owner->tp_dealloc;
}

static bool enter_call(Writer *writer, Hook *hook, PyObject *const *args, Py_ssize_t count, Py_ssize_t slot,
                       Ticket *ticket)
{
    Description found = {.peer = NO_PEER};
    long site;
    bool entered = false;
    if (describe(hook, args, count, &found) == DONE && (site = find_site(0)) >= 0) {
        ShapeKey key = {hook->method, args[0], found.dtype, slot, site, found.peer, found.tag, hook->flags};
        if (find_shape(writer, hook, &key, found.tensor, &ticket->shape) == DONE) {
            entered = enter(writer, ticket, found.nbytes) == 0;
            if (!entered)
                Py_DECREF(ticket->shape.object);
        }
    }
    Py_XDECREF(found.tensor);
    Py_XDECREF(found.dtype);
    return entered;
}

/* Enqueues the op's device mark, if its record promises one. Only a signal handler's exception fails it. */
APART int mark(const Hook *hook, const Ticket *ticket)
{
    int32_t tag;
    memcpy(&tag, ticket->record.middle + TAG_AT, sizeof tag);
    if (!(ticket->record.middle[FLAGS_AT] & ON_STREAM && tag & MARKED))
        return 0;
    PyObject *done = call_helper(hook, "mark", "(iK)", tag, (unsigned long long)ticket->record.number);
    Py_XDECREF(done);
    return done ? 0 : -1;
}

STRAIGHT PyObject *call_post(PyObject *self, PyObject *const *args, size_t nargsf, PyObject *keywords)
{
    Hook *hook = (Hook *)self;
    Py_ssize_t count = PyVectorcall_NARGS(nargsf), slot;
    if (!active_writer || !count || !is_plain_instance(hook, args[0]))
        return in_python(hook, args, nargsf, keywords);
    Writer *writer = (Writer *)Py_NewRef(active_writer);
    Ticket ticket;
    if (find_call_slot(writer, hook, &slot) != DONE ||
        !enter_call(writer, hook, args, count, slot, &ticket)) {
        Py_DECREF(writer);
        return in_python(hook, args, nargsf, keywords);
    }
    bool may_block = ticket.shape.on_device || ticket.record.seq == 1;
    if (may_block)
        show(writer, slot, &ticket);
    bool interrupted = ticket.shape.on_device && mark(hook, &ticket) < 0;
    PyObject *work = interrupted ? NULL : PyObject_Vectorcall(hook->original, args, nargsf, keywords);
    if (may_block)
        close_slot(writer, slot);
    if (!work)
        report_error(writer, hook, "post_raised", &ticket);
    else if (work == Py_None)
        finish(writer, &ticket);
    else if (keep_ticket(writer, work, &ticket) < 0)
        PyErr_Clear(); /* out of memory: the op is posted, so the program must get its work */
    Py_DECREF(ticket.shape.object);
    Py_DECREF(writer);
    return work;
}

STRAIGHT PyObject *call_wait(PyObject *self, PyObject *const *args, size_t nargsf, PyObject *keywords)
{
    Hook *hook = (Hook *)self;
    if (!active_writer || PyVectorcall_NARGS(nargsf) != 1 || keywords || !is_plain_instance(hook, args[0]))
        return in_python(hook, args, nargsf, keywords);
    Writer *writer = (Writer *)Py_NewRef(active_writer);
    bool where_posted = PyEval_GetGlobals() == hook->c10d_globals;
    long site = where_posted ? 0 : find_site(0);
    Py_ssize_t slot;
    Ticket ticket;
    if (site < 0 || find_call_slot(writer, hook, &slot) != DONE ||
        take_ticket(writer, args[0], &ticket) != DONE) {
        Py_DECREF(writer);
        return in_python(hook, args, nargsf, keywords);
    }
    if (where_posted)
        show(writer, slot, &ticket);
    else
        await_later(writer, slot, &ticket, site);
    PyObject *result = PyObject_Vectorcall(hook->original, args, nargsf, NULL);
    close_slot(writer, slot);
    if (result)
        finish(writer, &ticket);
    else
        report_error(writer, hook, "wait_raised", &ticket);
    bool waited_later = ticket.record.middle[FLAGS_AT] & DEVICE && !where_posted;
    if (result && (ticket.shape.any_source || waited_later) && writer == active_writer) {
        PyObject *done = ticket.shape.any_source
                             ? call_helper(hook, "credit_source", "(NO)", ticket_as_tuple(&ticket), args[0])
                             : call_helper(hook, "note_later_wait", "(N)", ticket_as_tuple(&ticket));
        if (!done)
            Py_CLEAR(result);
        Py_XDECREF(done);
    }
    Py_DECREF(ticket.shape.object);
    Py_DECREF(writer);
    return result;
}
