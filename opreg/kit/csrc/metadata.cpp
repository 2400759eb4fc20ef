// The native twins of `read` and `bump` in opreg/runtime/tensors/metadata.py, which defines what they do.
// In Python each fact of each tensor costs about 0.1 us; here a whole call costs 0.4.

#include <Python.h>
#include <c10/core/GradMode.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>

#include <cstring>
#include <memory>

namespace {

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;
using Words = c10::SmallVector<int64_t, 96>;

struct PythonError {};  // the interpreter holds the exception

Owned owned(PyObject* object) {
  if (!object) throw PythonError();
  return Owned(object);
}

PyTypeObject* tensor_type;
PyObject* cache_key;
PyObject* cdata_name;

// Through `_cdata`, since the layout of a tensor's Python object differs between torch's releases.
c10::TensorImpl* impl_of(PyObject* tensor) {
  return static_cast<c10::TensorImpl*>(PyLong_AsVoidPtr(owned(PyObject_GetAttr(tensor, cdata_name)).get()));
}

Owned as_bytes(const Words& words) {
  return owned(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)));
}

// The first word of each entry of a key.
enum Tag : int64_t { kNone, kTensor, kSize, kFloat, kOther, kNeighbours };

struct AddressRange {
  int64_t index;
  c10::Device device;
  intptr_t start, stop;
};

struct Metadata {
  Words key, sizes;
  c10::SmallVector<Owned, 4> others;  // the parts of the key that only Python can compare
  c10::SmallVector<AddressRange, 16> ranges;

  void add(int64_t index, PyObject* value) {
    if (value == Py_None) return key.push_back(kNone);
    if (PyObject_TypeCheck(value, tensor_type)) return add_tensor(index, *impl_of(value));
    if (PyLong_CheckExact(value)) {
      int overflows;
      const int64_t size = PyLong_AsLongLongAndOverflow(value, &overflows);
      if (!overflows) {
        sizes.push_back(size);
        return key.push_back(kSize);
      }
    }
    if (PyFloat_CheckExact(value)) {
      const double number = PyFloat_AS_DOUBLE(value);
      int64_t bits;
      std::memcpy(&bits, &number, sizeof bits);
      return key.append({kFloat, bits});
    }
    key.push_back(kOther);
    others.push_back(owned(PyObject_CallOneArg(cache_key, value)));
  }

  void add_tensor(int64_t index, const c10::TensorImpl& tensor) {
    const c10::DispatchKeySet keys = tensor.key_set();
    // Asking a subclass or a tracer's stand-in for its sizes would run Python.
    if (keys.has(c10::DispatchKey::Python) || tensor.has_symbolic_sizes_strides()) {
      PyErr_SetString(PyExc_TypeError, "not a plain tensor");
      throw PythonError();
    }
    const c10::IntArrayRef shape = tensor.sizes(), strides = tensor.strides();
    const c10::Device device = tensor.device();
    key.append({kTensor, static_cast<int64_t>(keys.raw_repr()), static_cast<int64_t>(tensor.dtype().toScalarType()),
                device.index(), static_cast<int64_t>(shape.size()),
                tensor.requires_grad() && c10::GradMode::is_enabled()});
    sizes.append(shape.begin(), shape.end());
    sizes.append(strides.begin(), strides.end());
    if (!(device.is_cpu() || device.is_cuda()) || tensor.numel() == 0 || !tensor.has_storage()) return;
    const auto start = reinterpret_cast<intptr_t>(tensor.data());
    int64_t last = 0;
    for (size_t dim = 0; dim < shape.size(); ++dim) last += (shape[dim] - 1) * strides[dim];
    if (start) ranges.push_back({index, device, start, start + (last + 1) * static_cast<int64_t>(tensor.itemsize())});
  }

  void add_neighbours(uint64_t writable) {
    const auto is_writable = [&](const AddressRange& range) { return range.index < 64 && writable >> range.index & 1; };
    for (auto a = ranges.begin(); a != ranges.end(); ++a) {
      for (auto b = a + 1; b != ranges.end(); ++b) {
        if ((is_writable(*a) || is_writable(*b)) && a->start < b->stop && b->start < a->stop &&
            a->device == b->device) {
          key.append({kNeighbours, a->index, b->index});
          sizes.push_back(b->start - a->start);
        }
      }
    }
  }

  Owned whole_kind() {
    if (others.empty()) return as_bytes(key);
    Owned parts = owned(PyTuple_New(others.size() + 1));
    PyTuple_SET_ITEM(parts.get(), 0, as_bytes(key).release());
    for (size_t i = 0; i < others.size(); ++i) PyTuple_SET_ITEM(parts.get(), i + 1, others[i].release());
    return parts;
  }
};

template <class Body>
PyObject* raising_in_python(Body body) try {
  return body();
} catch (const PythonError&) {
  return nullptr;
} catch (const std::exception& error) {
  PyErr_SetString(PyExc_RuntimeError, error.what());
  return nullptr;
}

PyObject* read_metadata(PyObject*, PyObject* const* values, Py_ssize_t count) {
  return raising_in_python([&] {
    const uint64_t writable = PyLong_AsUnsignedLongLong(values[0]);
    if (PyErr_Occurred()) throw PythonError();
    Metadata metadata;
    const c10::impl::LocalDispatchKeySet local = c10::impl::tls_local_dispatch_key_set();
    metadata.key.push_back((local.included_ - local.excluded_).raw_repr());
    for (Py_ssize_t i = 1; i < count; ++i) metadata.add(i - 1, values[i]);
    metadata.add_neighbours(writable);
    return PyTuple_Pack(2, metadata.whole_kind().get(), as_bytes(metadata.sizes).get());
  });
}

PyObject* bump(PyObject*, PyObject* written) {
  return raising_in_python([&] {
    const bool is_tuple = PyTuple_Check(written);
    for (Py_ssize_t i = 0; i < (is_tuple ? PyTuple_GET_SIZE(written) : 1); ++i) {
      c10::TensorImpl* tensor = impl_of(is_tuple ? PyTuple_GET_ITEM(written, i) : written);
      if (tensor->version_counter().enabled()) tensor->bump_version();  // an inference tensor has none
    }
    Py_RETURN_NONE;
  });
}

PyObject* imported(const char* module, const char* name) {
  return owned(PyObject_GetAttrString(owned(PyImport_ImportModule(module)).get(), name)).release();
}

PyMethodDef functions[] = {
    {"read", reinterpret_cast<PyCFunction>(read_metadata), METH_FASTCALL, nullptr},
    {"bump", bump, METH_O, nullptr},
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "opreg_metadata", nullptr, -1, functions};

}  // namespace

PyMODINIT_FUNC PyInit_opreg_metadata() {
  return raising_in_python([] {
    tensor_type = reinterpret_cast<PyTypeObject*>(imported("torch", "Tensor"));
    cache_key = imported("opreg.core.call", "cache_key");
    cdata_name = owned(PyUnicode_InternFromString("_cdata")).release();
    return PyModule_Create(&definition);
  });
}
