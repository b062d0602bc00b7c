// The stable ABI reduces any exception of torch's to an error code, and has no way to throw torch.OutOfMemoryError.
// So a failed allocation is repeated through Python, to learn the cause, and pybind11 is told which type to raise.
#if defined(CUDA_KERNEL)
#include "bindings/memory.h"

#include <Python.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <memory>
#include <stdexcept>

// Python calls every op through pybind11, which catches this class by its name, from whichever library, and lets it
// set the error. pybind11's own header needs more than the limited API. Any other caller sees a std::runtime_error.
namespace pybind11 {

class builtin_exception : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
  virtual void set_error() const = 0;  // called with the GIL
};

}  // namespace pybind11

namespace mamba3::bindings {
namespace {

using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;
using Reference = std::unique_ptr<PyObject, decltype(&Py_DecRef)>;

Reference own(PyObject* object) { return {object, Py_DecRef}; }

// Null, with the error set, if it fails.
Reference from_torch(const char* name) {
  const Reference torch = own(PyImport_ImportModule("torch"));
  return own(torch ? PyObject_GetAttrString(torch.get(), name) : nullptr);
}

class OutOfMemory : public pybind11::builtin_exception {
 public:
  using builtin_exception::builtin_exception;

  void set_error() const override {
    if (const Reference type = from_torch("OutOfMemoryError")) PyErr_SetString(type.get(), what());
  }
};

// Ops run without the GIL.
struct WithGil {
  const PyGILState_STATE state = PyGILState_Ensure();

  ~WithGil() { PyGILState_Release(state); }
};

// Whether torch.empty gives this many bytes. If not, the error is set.
bool can_allocate(const std::string& device, Sizes sizes, int64_t element_bytes) {
  const Reference shape = own(Py_BuildValue("[L]", static_cast<long long>(element_bytes)));
  for (const int64_t size : sizes) {
    const Reference number = own(shape ? PyLong_FromLongLong(size) : nullptr);
    if (!number || PyList_Append(shape.get(), number.get()) != 0) return false;
  }
  const Reference empty = from_torch("empty"), byte = empty ? from_torch("uint8") : own(nullptr);
  if (!shape || !byte) return false;
  const Reference arguments = own(PyTuple_Pack(1, shape.get()));
  const Reference keywords = own(Py_BuildValue("{sOss}", "dtype", byte.get(), "device", device.c_str()));
  return arguments && keywords && own(PyObject_Call(empty.get(), arguments.get(), keywords.get()));
}

[[noreturn]] void throw_python_error() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  const Reference parts[] = {own(type), own(value), own(traceback)}, text = own(PyObject_Str(value));
  const Reference utf8 = own(text ? PyUnicode_AsUTF8String(text.get()) : nullptr);
  const std::string message = utf8 ? PyBytes_AsString(utf8.get()) : "mamba3: an allocation failed";
  PyErr_Clear();
  const Reference out_of_memory = from_torch("OutOfMemoryError");
  PyErr_Clear();
  if (PyErr_GivenExceptionMatches(type, out_of_memory.get())) throw_out_of_memory(message);
  throw std::runtime_error(message);
}

// Called while the op still holds all that it has allocated, so torch's figures are those of the failure.
[[noreturn]] void explain_failure(const Tensor& like, Sizes sizes, std::optional<ScalarType> dtype) {
  const std::string device = like.is_cuda() ? "cuda:" + std::to_string(like.get_device_index()) : "cpu";
  int64_t bytes = torch::stable::new_empty(like, {0}, dtype).element_size();
  const WithGil gil;
  if (!can_allocate(device, sizes, bytes)) throw_python_error();
  for (const int64_t size : sizes) bytes *= size;
  throw_out_of_memory("CUDA out of memory. Tried to allocate " + std::to_string(bytes) + " bytes on " + device +
                      ", which were free a moment later.");
}

// The shims' number for a dtype.
int32_t code_of(ScalarType dtype) { return torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype)); }

// A layer's backward allocates twenty tensors, and this shim spares each the boxing of stable::new_empty.
Tensor allocate(const Tensor& like, Sizes sizes, std::optional<ScalarType> dtype) {
  const std::vector<int64_t> strides = compact_strides(sizes);
  int32_t code = 0, device_type = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(like.get(), &code));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(like.get(), &device_type));
  AtenTensorHandle result = nullptr;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype ? code_of(*dtype) : code, device_type,
                               like.get_device_index(), &result) != AOTI_TORCH_SUCCESS) {
    explain_failure(like, sizes, dtype);
  }
  return Tensor(result);
}

}  // namespace

std::vector<int64_t> compact_strides(Sizes sizes) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (int axis = std::ssize(sizes) - 1; axis > 0; --axis) {
    strides[axis - 1] = uint64_t(strides[axis]) * std::max<int64_t>(sizes[axis], 1);  // torch refuses what wraps
  }
  return strides;
}

Tensor empty(const Tensor& like, const std::vector<int64_t>& sizes, std::optional<ScalarType> dtype) {
  return allocate(like, sizes, dtype);
}

Tensor compact_like(const Tensor& like, std::optional<ScalarType> dtype) { return allocate(like, like.sizes(), dtype); }

Tensor window(const Tensor& tensor, int64_t first, const std::vector<int64_t>& sizes,
              const std::vector<int64_t>& strides) {
  AtenTensorHandle result = nullptr;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch__reinterpret_tensor(tensor.get(), sizes.size(), sizes.data(), strides.data(), first, &result));
  return Tensor(result);
}

void throw_out_of_memory(const std::string& message) { throw OutOfMemory(message); }

}  // namespace mamba3::bindings
#endif
