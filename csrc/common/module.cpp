// The Python module: converts arguments to views and calls the exposed kernels without the GIL.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <array>
#include <deque>

#include "common/dlpack.h"
#include "common/kernel.h"

namespace py = pybind11;

namespace geomops {
namespace {

constexpr size_t kMaxArguments = 28;
constexpr size_t kContextArguments = 3;

// Looked up once, and kept for the life of the process.
struct Torch {
  py::handle tensor = py::object(py::module_::import("torch").attr("Tensor")).release();
  py::handle parameter = py::object(py::module_::import("torch.nn").attr("Parameter")).release();
  py::handle is_neg = PyUnicode_InternFromString("is_neg");
  py::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  const dlpack::Exchange* exchange =
      py::capsule(tensor.attr("__dlpack_c_exchange_api__")).get_pointer<dlpack::Exchange>();

  Torch() {
    if (exchange->major != dlpack::kMajorVersion || !exchange->view)
      throw py::import_error("this torch has a newer DLPack than geomops; upgrade geomops");
  }

  bool is_tensor(py::handle object) const {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor.ptr()));
  }

  dlpack::View view(py::handle object) const {
    dlpack::View result;
    if (exchange->view(object.ptr(), &result)) throw py::error_already_set();
    return result;
  }
};

const Torch* torch;

DType dtype_of(const dlpack::View& view) {
  using namespace dlpack;
  constexpr std::pair<int, int> kTypes[] = {{kFloat, 16}, {kBFloat, 16}, {kFloat, 32}, {kFloat, 64},
                                            {kBool, 8},   {kUInt, 8},    {kInt, 32},   {kInt, 64}};
  const auto found =
      std::find(std::begin(kTypes), std::end(kTypes), std::pair<int, int>(view.code, view.bits));
  if (found == std::end(kTypes)) throw py::type_error("no native kernel takes a tensor of this dtype");
  return DType(found - kTypes);
}

void read_tensor(const dlpack::View& source, Tensor& tensor) {
  if (source.ndim > Tensor::kMaxDims) fail("a tensor has ", source.ndim, " dimensions; the limit is 64");
  tensor.present = true, tensor.on_host = source.device_type == dlpack::kCpu;
  if (tensor.on_host != (context.device < 0)) fail("the tensors of one call must be on one device");
  tensor.dtype = dtype_of(source), tensor.ndim = source.ndim;
  std::copy_n(source.shape, source.ndim, tensor.shape);
  std::copy_n(source.strides, source.ndim, tensor.strides);
  tensor.pointer = static_cast<char*>(source.data) + source.byte_offset;
  if (!source.data && tensor.numel()) fail("a native kernel was given a tensor without data");
}

// The bytes of a signature. Each entry starts with its kind and gives its own length, so none are confused.
class Signature {
 public:
  // False for anything but an ordinary, dense tensor in memory, or a plain option.
  bool add(py::handle argument) {
    PyObject* object = argument.ptr();
    const py::handle type = py::type::handle_of(argument);
    if (type.is(torch->tensor) || type.is(torch->parameter)) return add_tensor(object);
    if (argument.is_none() || PyBool_Check(object)) return put('c', object);
    if (PyFloat_CheckExact(object)) return put('f', PyFloat_AS_DOUBLE(object));
    if (PyLong_CheckExact(object)) {
      int overflow;
      return put('i', PyLong_AsLongLongAndOverflow(object, &overflow)) && !overflow;
    }
    if (PyUnicode_CheckExact(object)) {
      Py_ssize_t size;
      const char* text = PyUnicode_AsUTF8AndSize(object, &size);
      return text && put('s', size) && append(text, size);
    }
    if (!PyList_Check(object) && !PyTuple_Check(object)) return false;
    PyObject** items = PySequence_Fast_ITEMS(object);
    const Py_ssize_t count = PySequence_Fast_GET_SIZE(object);
    return put('l', count) && std::all_of(items, items + count, [&](PyObject* item) { return add(item); });
  }

  PyObject* bytes() const { return PyBytes_FromStringAndSize(bytes_, size_); }

 private:
  bool add_tensor(PyObject* object) {
    dlpack::View view;
    if (torch->exchange->view(object, &view)) return false;
    if (view.device_type != dlpack::kCpu && view.device_type != dlpack::kCuda) return false;
    if (!view.data && std::count(view.shape, view.shape + view.ndim, 0) == 0) return false;
    bool tracked = false;
    if (view.code != dlpack::kInt && view.code != dlpack::kUInt) {
      if (!is(Py_False, PyObject_CallMethodNoArgs(object, torch->is_neg.ptr()))) return false;
      tracked = is(Py_True, PyObject_GetAttr(object, torch->requires_grad.ptr()));
    }
    const uint8_t facts[] = {uint8_t(view.device_type), uint8_t(view.device_id), view.code, view.bits,
                             tracked};
    return put('t', view.ndim) && append(facts, sizeof facts) &&
           append(view.shape, view.ndim * sizeof(int64_t)) &&
           append(view.strides, view.ndim * sizeof(int64_t));
  }

  static bool is(PyObject* expected, PyObject* result) {
    Py_XDECREF(result);
    return result == expected;
  }

  template <class T>
  bool put(char kind, T value) {
    return append(&kind, 1) && append(&value, sizeof value);
  }

  bool append(const void* data, size_t size) {
    if (size_ + size > sizeof bytes_) return false;
    std::copy_n(static_cast<const char*>(data), size, bytes_ + size_);
    size_ += size;
    return true;
  }

  char bytes_[2048];
  size_t size_ = 0;
};

PyObject* signature(PyObject*, PyObject* arguments) {
  Signature result;
  if (result.add(arguments)) return result.bytes();
  PyErr_Clear();
  Py_RETURN_NONE;
}

void read_argument(py::handle source, Argument& argument) {
  if (PyLong_Check(source.ptr())) {
    argument.real = argument.integer = source.cast<int64_t>();
  } else if (PyFloat_Check(source.ptr())) {
    argument.real = PyFloat_AS_DOUBLE(source.ptr());
  } else if (PyList_Check(source.ptr()) || PyTuple_Check(source.ptr())) {
    for (py::handle number : source) {
      if (argument.numbers.count == Numbers::kCapacity) fail("a native kernel was given too many numbers");
      argument.numbers.values[argument.numbers.count++] = number.cast<double>();
    }
  } else if (torch->is_tensor(source)) {
    read_tensor(torch->view(source), argument.tensor);
  } else if (!source.is_none()) {
    throw py::type_error("a native kernel cannot take " + std::string(py::repr(source)));
  }
}

int64_t run(const Kernel& kernel, PyObject* const* given, size_t count) {
  if (count != kernel.arity + kContextArguments || kernel.arity > kMaxArguments) {
    throw py::type_error(std::string(kernel.name) +
                         ": the native module does not match the Python code; rebuild it");
  }
  context = {int(PyLong_AsLong(given[0])), int(PyLong_AsLong(given[1])), PyLong_AsVoidPtr(given[2])};
  std::array<Argument, kMaxArguments> arguments;
  for (size_t i = 0; i < kernel.arity; ++i) read_argument(given[i + kContextArguments], arguments[i]);
  py::gil_scoped_release unlocked;
  return kernel.call(arguments.data());
}

// A plain C function: pybind11's own dispatch costs as much as a small kernel.
PyObject* call(PyObject* index, PyObject* const* given, Py_ssize_t count) {
  try {
    return PyLong_FromLongLong(run(kernels()[PyLong_AsSize_t(index)], given, count));
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

void define(py::module_& module, PyMethodDef method, py::object self) {
  static std::deque<PyMethodDef> methods;
  module.add_object(method.ml_name, py::reinterpret_steal<py::object>(
                                        PyCFunction_New(&methods.emplace_back(method), self.ptr())));
}

}  // namespace
}  // namespace geomops

PYBIND11_MODULE(GEOMOPS_MODULE, module) {
  using namespace geomops;
  torch = new Torch;
  define(module, {"signature", signature, METH_O, nullptr}, py::none());
  for (size_t i = 0; i < kernels().size(); ++i)
    define(module, {kernels()[i].name, PyCFunction(reinterpret_cast<void*>(call)), METH_FASTCALL, nullptr},
           py::int_(i));
}
