/* torch's getters for `nbytes` and `dtype` are slow, so a plain tensor is read through DLPack's C interface,
 * where torch has that. The structs are those of its major version 1. */
#include "stamp.h"

typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;

typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *export_owned, *import_owned;
    int (*view)(void *tensor, DLTensor *out);
} DLPackExchange;

enum { DLPACK_MAJOR = 1, DL_CPU = 1, DL_CUDA = 2, DL_ROCM = 10, DL_UINT = 1 };

static PyTypeObject *plain_tensor;
static int (*fill_view)(void *, DLTensor *);

/* torch refuses sparse and meta tensors, among others. It makes a backtrace each time, so once is enough. */
static RARE void stop_viewing(void)
{
    fill_view = NULL;
    PyErr_Clear();
}

/* False for a tensor that must be asked for its attributes. It never waits for the device. */
bool view_tensor(PyObject *tensor, View *view)
{
    DLTensor seen;
    if (!fill_view || !Py_IS_TYPE(tensor, plain_tensor))
        return false;
    if (fill_view(tensor, &seen) != 0) {
        stop_viewing();
        return false;
    }
    bool is_cuda = seen.device_type == DL_CUDA || seen.device_type == DL_ROCM;
    bool ambiguous = seen.code <= DL_UINT && seen.bits == 8; /* torch gives int1 to int7 as int8 */
    uint64_t nbytes = seen.bits * seen.lanes / 8;
    for (int i = 0; i < seen.ndim; i++)
        nbytes *= seen.shape[i];
    if (ambiguous || !(is_cuda || seen.device_type == DL_CPU) || nbytes >= MAX_BYTES)
        return false;
    *view = (View){nbytes, seen.code | seen.bits << 8 | (uint32_t)seen.lanes << 16, is_cuda};
    return true;
}

PyObject *view_tensors_with(PyObject *Py_UNUSED(module), PyObject *args)
{
    static const char name[] = "dlpack_exchange_api";
    PyObject *type, *capsule;
    if (!PyArg_ParseTuple(args, "O!O", &PyType_Type, &type, &capsule))
        return NULL;
    const DLPackExchange *api = PyCapsule_IsValid(capsule, name) ? PyCapsule_GetPointer(capsule, name) : NULL;
    fill_view = api && api->major == DLPACK_MAJOR ? api->view : NULL;
    Py_XSETREF(plain_tensor, (PyTypeObject *)Py_NewRef(type));
    return PyBool_FromLong(fill_view != NULL);
}
