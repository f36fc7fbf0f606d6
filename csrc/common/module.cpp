// The Python module: converts arguments to views and calls the exposed kernels without the GIL.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <array>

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

// A hashable stand-in for arguments that keeps each tensor's device, dtype and shape. None for a subclass.
py::object signature(const Torch& torch, const py::tuple& arguments) {
  py::tuple result(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const py::handle argument = PyTuple_GET_ITEM(arguments.ptr(), i), type = py::type::handle_of(argument);
    py::object entry = py::reinterpret_borrow<py::object>(argument);
    if (type.is(torch.tensor) || type.is(torch.parameter)) {
      const dlpack::View view = torch.view(argument);
      if (view.ndim > Tensor::kMaxDims) return py::none();
      int64_t words[Tensor::kMaxDims + 1] = {int64_t{view.device_id} << 32 | view.device_type << 16 |
                                             view.code << 8 | view.bits};
      std::copy_n(view.shape, view.ndim, words + 1);
      entry = py::bytes(reinterpret_cast<const char*>(words), (view.ndim + 1) * sizeof *words);
    } else if (torch.is_tensor(argument)) {
      return py::none();
    } else if (PyList_Check(argument.ptr())) {
      entry = py::tuple(entry);
    }
    PyTuple_SET_ITEM(result.ptr(), i, entry.release().ptr());
  }
  return std::move(result);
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
  } else if (torch.is_tensor(source)) {
    read_tensor(torch.view(source), argument.tensor);
  } else if (!source.is_none()) {
    throw py::type_error("a native kernel cannot take " + std::string(py::repr(source)));
  }
}

int64_t call(const Torch& torch, const Kernel& kernel, const py::args& given) {
  if (given.size() != kernel.arity + kContextArguments || kernel.arity > kMaxArguments) {
    throw py::type_error(std::string(kernel.name) +
                         ": the native module does not match the Python code; rebuild it");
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
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2"))
    return names;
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
  module.def("signature", [](const py::tuple& arguments) { return signature(torch, arguments); });
  for (const Kernel& kernel : kernels()) {
    module.def(kernel.name, [kernel](const py::args& given) { return call(torch, kernel, given); });
  }
}
