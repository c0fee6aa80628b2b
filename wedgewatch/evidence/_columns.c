/* The module wedgewatch.evidence._columns: the two passes that columns.py makes over every row of a history.
 * In Python they take as long as decoding the history. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include <stdbool.h>
#include <stdint.h>

#define MOST_FIELDS 64
#define ROW(rows, n) PyTuple_GET_ITEM(rows, n)

/* Where a field lies in each row, which saves a lookup for each cell. Returns -1 on an error. */
static Py_ssize_t offset_of(PyObject *rows, PyObject *field)
{
    PyTypeObject *type = Py_TYPE(ROW(rows, 0));
    PyObject *found = PyObject_GetAttr((PyObject *)type, field);
    if (!found)
        return -1;
    bool is_slot = Py_IS_TYPE(found, &PyMemberDescr_Type) && PyType_IsSubtype(type, PyDescr_TYPE(found));
    PyMemberDef *member = is_slot ? ((PyMemberDescrObject *)found)->d_member : NULL;
    Py_ssize_t offset = member && member->type == T_OBJECT_EX ? member->offset : -1;
    Py_DECREF(found);
    if (offset < 0)
        PyErr_Format(PyExc_TypeError, "%R is no slot of the rows", field);
    return offset;
}

static bool are_alike(PyObject *rows)
{
    bool alike = PyTuple_GET_SIZE(rows) > 0;
    for (Py_ssize_t n = 1; alike && n < PyTuple_GET_SIZE(rows); n++)
        alike = Py_TYPE(ROW(rows, n)) == Py_TYPE(ROW(rows, 0));
    if (!alike)
        PyErr_SetString(PyExc_TypeError, "there must be rows, all of one type");
    return alike;
}

/* A borrowed reference. A field that was deleted reads as None. */
static PyObject *cell(PyObject *row, Py_ssize_t offset)
{
    PyObject *value = *(PyObject **)((char *)row + offset);
    return value ? value : Py_None;
}

/* Returns -1 on an error. */
static int have_same_cells(PyObject *row, PyObject *other, const Py_ssize_t *offsets, Py_ssize_t count)
{
    int same = 1;
    for (Py_ssize_t n = 0; same == 1 && n < count; n++)
        if (cell(row, offsets[n]) != cell(other, offsets[n]))
            same = PyObject_RichCompareBool(cell(row, offsets[n]), cell(other, offsets[n]), Py_EQ);
    return same;
}

/* The place of the first row with the same cells, which may be this one. Returns -1 on an error. */
static Py_ssize_t look_up(PyObject *seen, PyObject *row, Py_ssize_t place, const Py_ssize_t *offsets,
                          Py_ssize_t count)
{
    PyObject *key = PyTuple_New(count), *own = key ? PyLong_FromSsize_t(place) : NULL;
    for (Py_ssize_t n = 0; own && n < count; n++)
        PyTuple_SET_ITEM(key, n, Py_NewRef(cell(row, offsets[n])));
    PyObject *first = own ? PyDict_SetDefault(seen, key, own) : NULL;
    Py_ssize_t found = first ? PyLong_AsSsize_t(first) : -1;
    Py_XDECREF(key);
    Py_XDECREF(own);
    return found;
}

static PyObject *patterns(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *rows, *fields;
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &rows, &PyTuple_Type, &fields) || !are_alike(rows))
        return NULL;
    Py_ssize_t offsets[MOST_FIELDS], count = PyTuple_GET_SIZE(fields), length = PyTuple_GET_SIZE(rows);
    if (count > MOST_FIELDS)
        return PyErr_Format(PyExc_ValueError, "more than %d fields", MOST_FIELDS);
    for (Py_ssize_t n = 0; n < count; n++)
        if ((offsets[n] = offset_of(rows, PyTuple_GET_ITEM(fields, n))) < 0)
            return NULL;

    PyObject *codes = PyList_New(length), *seen = codes ? PyDict_New() : NULL;
    bool works = seen != NULL;
    /* A loop repeats itself, so a row is mostly like the one that follows the last row's twin. */
    for (Py_ssize_t place = 0, twin = 0; works && place < length; place++, twin++) {
        int same = twin < place ? have_same_cells(ROW(rows, place), ROW(rows, twin), offsets, count) : 0;
        if (!same)
            twin = look_up(seen, ROW(rows, place), place, offsets, count);
        PyObject *code = same < 0 || twin < 0 ? NULL
                         : twin < place       ? Py_NewRef(PyList_GET_ITEM(codes, twin))
                                              : PyLong_FromSsize_t(PyDict_GET_SIZE(seen) - 1);
        PyList_SET_ITEM(codes, place, code);
        works = code != NULL;
    }
    PyObject *firsts = works ? PyDict_Values(seen) : NULL;
    PyObject *result = firsts ? PyTuple_Pack(2, codes, firsts) : NULL;
    Py_XDECREF(codes);
    Py_XDECREF(seen);
    Py_XDECREF(firsts);
    return result;
}

static PyObject *numbers(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *rows, *field;
    if (!PyArg_ParseTuple(args, "O!U", &PyTuple_Type, &rows, &field) || !are_alike(rows))
        return NULL;
    Py_ssize_t offset = offset_of(rows, field), length = PyTuple_GET_SIZE(rows), floats = 0, integers = 0;
    if (offset < 0)
        return NULL;
    union {
        double real;
        uint64_t whole;
    } *values = PyMem_Calloc(length, sizeof *values + sizeof(uint32_t) + 1);
    if (!values)
        return PyErr_NoMemory();
    uint32_t *narrow = (uint32_t *)(values + length);
    char *absent = (char *)(narrow + length);
    uint64_t bits = 0;
    bool fits = true;
    for (Py_ssize_t n = 0; fits && n < length; n++) {
        PyObject *value = cell(ROW(rows, n), offset);
        if (PyFloat_CheckExact(value)) {
            values[n].real = PyFloat_AS_DOUBLE(value);
            floats++;
        } else if (PyLong_CheckExact(value)) {
            bits |= values[n].whole = PyLong_AsUnsignedLongLong(value);
            narrow[n] = (uint32_t)values[n].whole;
            fits = values[n].whole != UINT64_MAX || !PyErr_Occurred();
            integers++;
        } else {
            absent[n] = true;
            fits = value == Py_None;
        }
    }
    PyErr_Clear(); /* of an integer that is negative or too large */
    bool is_wide = floats || bits > UINT32_MAX;
    PyObject *result = !fits || (floats && integers)
                           ? Py_NewRef(Py_None)
                           : Py_BuildValue("sy#y#", floats ? "d" : is_wide ? "Q" : "I",
                                           is_wide ? (char *)values : (char *)narrow, length * (is_wide ? 8 : 4),
                                           absent, floats + integers < length ? length : 0);
    PyMem_Free(values);
    return result;
}

static PyMethodDef functions[] = {
    {"patterns", patterns, METH_VARARGS, NULL},
    {"numbers", numbers, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "wedgewatch.evidence._columns",
    .m_size = 0,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__columns(void)
{
    return PyModule_Create(&definition);
}
