// The Python module: converts arguments to views and calls the exposed kernels without the GIL.
#include <pybind11/pybind11.h>

#include <array>

#include "common/kernel.h"

namespace py = pybind11;

namespace geomops {
namespace {

constexpr size_t kMaxArguments = 28;
constexpr size_t kContextArguments = 3;

// Python objects looked up once, and kept for the life of the process.
struct Torch {
  static py::handle name(const char* text) { return PyUnicode_InternFromString(text); }

  py::handle data_ptr = name("data_ptr"), shape = name("shape"), stride = name("stride");
  py::handle dtype = name("dtype"), is_cpu = name("is_cpu");
  std::vector<py::handle> dtypes;  // In the order of DType.

  Torch() {
    for (const char* type : {"float16", "bfloat16", "float32", "float64", "bool", "uint8", "int32", "int64"}) {
      dtypes.push_back(py::object(py::module_::import("torch").attr(type)).release());
    }
  }
};

py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

void read_tensor(const Torch& torch, PyObject* source, Tensor& view) {
  const py::object dtype = owned(PyObject_GetAttr(source, torch.dtype.ptr()));
  size_t type = 0;
  while (type < torch.dtypes.size() && !dtype.is(torch.dtypes[type])) ++type;
  if (type == torch.dtypes.size()) throw py::type_error("no native kernel takes " + std::string(py::str(dtype)));
  const py::object shape = owned(PyObject_GetAttr(source, torch.shape.ptr()));
  const py::object strides = owned(PyObject_CallMethodNoArgs(source, torch.stride.ptr()));
  view.present = true;
  view.on_host = owned(PyObject_GetAttr(source, torch.is_cpu.ptr())).ptr() == Py_True;
  if (view.on_host != (context.device < 0)) fail("the tensors of one call must be on one device");
  view.dtype = DType(type);
  view.ndim = PyTuple_Size(shape.ptr());
  if (view.ndim > Tensor::kMaxDims) fail("a tensor has ", view.ndim, " dimensions; the limit is 64");
  for (int axis = 0; axis < view.ndim; ++axis) {
    view.shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape.ptr(), axis));
    view.strides[axis] = PyLong_AsLongLong(PyTuple_GetItem(strides.ptr(), axis));
  }
  view.pointer = PyLong_AsVoidPtr(owned(PyObject_CallMethodNoArgs(source, torch.data_ptr.ptr())).ptr());
}

void read_argument(const Torch& torch, py::handle source, Argument& argument) {
  if (PyLong_Check(source.ptr())) {
    argument.real = argument.integer = source.cast<int64_t>();
  } else if (PyFloat_Check(source.ptr())) {
    argument.real = PyFloat_AS_DOUBLE(source.ptr());
  } else if (PyList_Check(source.ptr()) || PyTuple_Check(source.ptr())) {
    for (py::handle number : source) {
      if (argument.numbers.count == Numbers::kCapacity) fail("a native kernel was given too many numbers");
      argument.numbers.values[argument.numbers.count++] = number.cast<double>();
    }
  } else if (!source.is_none()) {
    read_tensor(torch, source.ptr(), argument.tensor);
  }
}

int64_t call(const Torch& torch, const Kernel& kernel, const py::args& given) {
  if (given.size() != kernel.arity + kContextArguments || kernel.arity > kMaxArguments) {
    throw py::type_error(std::string(kernel.name) + ": the native module does not match the Python code; rebuild it");
  }
  context = {given[0].cast<int>(), given[1].cast<int>(), PyLong_AsVoidPtr(given[2].ptr())};
  std::array<Argument, kMaxArguments> arguments;
  for (size_t i = 0; i < kernel.arity; ++i) {
    read_argument(torch, PyTuple_GET_ITEM(given.ptr(), i + kContextArguments), arguments[i]);
  }
  py::gil_scoped_release unlocked;
  return kernel.call(arguments.data());
}

py::list instruction_sets() {
  py::list names;
  names.append("baseline");
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) return names;
  names.append("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    names.append("avx512");
  }
#endif
  return names;
}

}  // namespace
}  // namespace geomops

PYBIND11_MODULE(GEOMOPS_MODULE, module) {
  using namespace geomops;
  static const Torch torch;
  module.def("instruction_sets", instruction_sets, "The instruction sets of this processor, slowest first.");
  for (const Kernel& kernel : kernels()) {
    module.def(kernel.name, [kernel](const py::args& given) { return call(torch, kernel, given); });
  }
}
