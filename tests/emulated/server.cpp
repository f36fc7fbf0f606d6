// Stands in for module.cpp: calls the kernels on arguments from standard input. client.py writes the other
// side.
#include <algorithm>
#include <cstdio>
#include <string>

#include "common/threads.h"

using namespace geomops;

namespace {

enum Kind { kNone, kInteger, kReal, kNumbers, kTensor };
enum Status { kReturned, kValueError, kRuntimeError };

void read_bytes(void* data, size_t size) {
  if (fread(data, 1, size, stdin) != size) exit(0);
}

template <class T = int64_t>
T next() {
  T value;
  read_bytes(&value, sizeof value);
  return value;
}

void write_word(int64_t word) { fwrite(&word, sizeof word, 1, stdout); }

struct Storage {
  int64_t size = next();
  Buffer<char> bytes{size};
  Storage() { read_bytes(bytes.data(), size); }
};

void read_argument(const std::vector<Storage>& storages, Argument& argument) {
  const int64_t kind = next();
  if (kind == kInteger) argument.real = argument.integer = next();
  if (kind == kReal) argument.real = next<double>();
  if (kind == kNumbers) {
    argument.numbers.count = next();
    read_bytes(argument.numbers.values, argument.numbers.count * sizeof(double));
  }
  if (kind != kTensor) return;
  Tensor& tensor = argument.tensor;
  char* start = storages[next()].bytes.data();
  tensor.present = true, tensor.pointer = start + next(), tensor.dtype = DType(next()), tensor.ndim = next();
  read_bytes(tensor.shape, tensor.ndim * sizeof(int64_t));
  read_bytes(tensor.strides, tensor.ndim * sizeof(int64_t));
}

int64_t call(const std::string& name, const std::vector<Argument>& arguments) {
  for (const Kernel& kernel : kernels()) {
    if (kernel.name == name && kernel.arity == arguments.size()) return kernel.call(arguments.data());
  }
  throw std::runtime_error("no kernel " + name + " takes these arguments");
}

}  // namespace

int main() {
  for (;;) {
    std::string name(next(), ' '), message;
    read_bytes(name.data(), name.size());
    context.threads = next();
    const std::vector<Storage> storages(next());
    std::vector<Argument> arguments(next());
    for (Argument& argument : arguments) read_argument(storages, argument);
    int64_t result = 0, status = kReturned;
    try {
      result = call(name, arguments);
    } catch (const std::invalid_argument& error) {
      status = kValueError, message = error.what();
    } catch (const std::exception& error) {
      status = kRuntimeError, message = error.what();
    }
    write_word(status), write_word(result), write_word(message.size());
    fwrite(message.data(), 1, message.size(), stdout);
    for (const Storage& storage : storages) fwrite(storage.bytes.data(), 1, storage.size, stdout);
    fflush(stdout);
  }
}
