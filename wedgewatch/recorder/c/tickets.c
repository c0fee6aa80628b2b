/* Shapes and tickets pass between the two stamps as tuples: either may finish what the other began. */
#include "stamp.h"

/* The index of a row of `words` words, or -1 with an exception unless all of it lies in the ring. */
Py_ssize_t read_index(Writer *writer, PyObject *number, Py_ssize_t words)
{
    Py_ssize_t at = PyLong_AsSsize_t(number);
    if (at >= 0 && at <= writer->memory.len / 8 - words)
        return at;
    if (!PyErr_Occurred())
        PyErr_SetString(PyExc_IndexError, "outside the ring");
    return -1;
}

static int expect_tuple(PyObject *object, Py_ssize_t length, Py_ssize_t bytes_at, Py_ssize_t bytes)
{
    if (PyTuple_Check(object) && PyTuple_GET_SIZE(object) == length) {
        PyObject *packed = PyTuple_GET_ITEM(object, bytes_at);
        if (PyBytes_Check(packed) && PyBytes_GET_SIZE(packed) == bytes)
            return 0;
    }
    PyErr_SetString(PyExc_TypeError, "not a shape or a ticket");
    return -1;
}

static int read_flag(PyObject *channel, PyObject *name, bool *flag)
{
    PyObject *value = PyObject_GetAttr(channel, name);
    if (!value)
        return -1;
    *flag = value == Py_True;
    Py_DECREF(value);
    return 0;
}

/* From (channel, middle, salt, even). */
int read_shape(Writer *writer, PyObject *object, Shape *shape)
{
    if (expect_tuple(object, 4, 1, MIDDLE_BYTES) < 0)
        return -1;
    PyObject *channel = PyTuple_GET_ITEM(object, 0);
    PyObject *at = PyObject_GetAttr(channel, names.at);
    if (!at)
        return -1;
    shape->channel = read_index(writer, at, CHANNEL_WORDS);
    Py_DECREF(at);
    if (shape->channel < 0 || read_flag(channel, names.on_device, &shape->on_device) < 0 ||
        read_flag(channel, names.any_source, &shape->any_source) < 0)
        return -1;
    shape->salt = PyLong_AsSize_t(PyTuple_GET_ITEM(object, 2));
    if (PyErr_Occurred())
        return -1;
    memcpy(shape->middle, PyBytes_AS_STRING(PyTuple_GET_ITEM(object, 1)), MIDDLE_BYTES);
    shape->even = PyTuple_GET_ITEM(object, 3) == Py_True;
    shape->object = Py_NewRef(object);
    return 0;
}

/* From (number, at, record, posted, shape). */
APART int read_ticket(Writer *writer, PyObject *object, Ticket *ticket)
{
    if (expect_tuple(object, 5, 2, sizeof(Record)) < 0)
        return -1;
    memcpy(&ticket->record, PyBytes_AS_STRING(PyTuple_GET_ITEM(object, 2)), sizeof(Record));
    ticket->at = read_index(writer, PyTuple_GET_ITEM(object, 1), RECORD_WORDS);
    return ticket->at < 0 ? -1 : read_shape(writer, PyTuple_GET_ITEM(object, 4), &ticket->shape);
}

APART PyObject *ticket_as_tuple(const Ticket *ticket)
{
    const Record *record = &ticket->record;
    return Py_BuildValue("Kny#KO", (unsigned long long)record->number, ticket->at, (const char *)record,
                         (Py_ssize_t)sizeof *record, (unsigned long long)record->posted,
                         ticket->shape.object);
}

/* Moves the latest ticket into `posted`, where the Python stamp looks for it. */
int file_latest(Writer *writer)
{
    while (writer->latest_work) {
        Ticket ticket = writer->latest;
        Py_INCREF(ticket.shape.object);
        PyObject *key = PyLong_FromVoidPtr(writer->latest_work);
        PyObject *tuple = key ? ticket_as_tuple(&ticket) : NULL;
        int status = tuple ? 0 : -1;
        /* Making the tuple can start a collection, during which another thread may take the ticket. */
        if (tuple && writer->latest_work && writer->latest.record.number == ticket.record.number) {
            writer->latest_work = NULL;
            Py_CLEAR(writer->latest.shape.object);
            status = PyDict_SetItem(writer->posted, key, tuple);
        }
        Py_XDECREF(tuple);
        Py_XDECREF(key);
        Py_DECREF(ticket.shape.object);
        if (status < 0)
            return -1;
    }
    return 0;
}

/* Takes the work's entry out of `posted`. NULL, with no exception, if it has none. */
static APART PyObject *pop_posted(Writer *writer, PyObject *work)
{
    PyObject *key = PyDict_GET_SIZE(writer->posted) ? PyLong_FromVoidPtr(work) : NULL;
    if (!key)
        return NULL;
    PyObject *tuple = Py_XNewRef(PyDict_GetItemWithError(writer->posted, key));
    if (tuple && PyDict_DelItem(writer->posted, key) < 0)
        Py_CLEAR(tuple);
    Py_DECREF(key);
    return tuple;
}

int keep_ticket(Writer *writer, PyObject *work, const Ticket *ticket)
{
    if (writer->latest_work || PyDict_GET_SIZE(writer->posted)) {
        if (file_latest(writer) < 0)
            return -1;
        /* A work that was never waited for may have had the same address. */
        Py_XDECREF(pop_posted(writer, work));
        if (PyErr_Occurred() || file_latest(writer) < 0)
            return -1;
    }
    writer->latest = *ticket;
    Py_INCREF(ticket->shape.object);
    writer->latest_work = work;
    return 0;
}

Outcome take_ticket(Writer *writer, PyObject *work, Ticket *ticket)
{
    if (writer->latest_work == work) {
        *ticket = writer->latest;
        writer->latest_work = NULL;
        writer->latest.shape.object = NULL;
        return DONE;
    }
    PyObject *tuple = pop_posted(writer, work);
    if (!tuple)
        return PyErr_Occurred() ? FAILED : DECLINED;
    int status = read_ticket(writer, tuple, ticket);
    Py_DECREF(tuple);
    return status < 0 ? FAILED : DONE;
}
