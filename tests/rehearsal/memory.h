// The card's memory, and views of it as tensors of the host.
#pragma once

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <atomic>
#include <cstring>

namespace {

using namespace c10;
using at::Tensor;

const Device kCard(kCUDA, 0), kHost(kCPU);

// A CUDA graph. Its steps also run while it is captured, and what they wrote to its pool is then poisoned.
struct Graph {
  std::vector<std::function<void()>> steps;
  std::vector<Storage> pool;
  std::vector<weak_intrusive_ptr<StorageImpl>> used;
};

std::shared_ptr<Graph> capturing;
std::atomic<int64_t> allocated_bytes = 0;

// New memory reads as NaN or -1, which exposes any element that a kernel leaves unwritten. So do the margins
// around it, which expose a read or a write just outside.
class Allocation {
 public:
  explicit Allocation(size_t bytes)
      : bytes_(bytes), start_(static_cast<uint8_t*>(std::aligned_alloc(kMargin, extent()))) {
    TORCH_CHECK_WITH(OutOfMemoryError, start_, "CUDA out of memory");
    poison();
    allocated_bytes += bytes_;
  }
  ~Allocation() { std::free(start_), allocated_bytes -= bytes_; }
  static void release(void* allocation) { delete static_cast<Allocation*>(allocation); }

  static Allocation* of(const Storage& storage) {
    return storage.data_ptr().cast_context<Allocation>(release);
  }

  uint8_t* data() const { return start_ + kMargin; }
  void poison() { std::memset(start_, kPoison, extent()); }
  bool is_overrun() const {
    const auto is_written = [](uint8_t byte) { return byte != kPoison; };
    return std::any_of(start_, data(), is_written) ||
           std::any_of(data() + bytes_, start_ + extent(), is_written);
  }

  const Graph* const graph = capturing.get();  // The one whose pool it is in.

 private:
  static constexpr size_t kMargin = 512;  // Also the alignment that torch's CUDA allocator gives.
  static constexpr uint8_t kPoison = 0xff;
  size_t extent() const { return (bytes_ / kMargin + 3) * kMargin; }

  const size_t bytes_;
  uint8_t* const start_;
};

struct CardAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, kCard};
    auto* allocation = new Allocation(bytes);
    return {allocation->data(), allocation, Allocation::release, kCard};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
} card_allocator;

// The key for tensors of the same layout on a device.
DispatchKeySet key_on(Device device, DispatchKeySet keys) {
  const DispatchKeySet layouts({DispatchKey::Dense, DispatchKey::Sparse, DispatchKey::SparseCsr});
  const auto backend = device.is_cuda() ? BackendComponent::CUDABit : BackendComponent::CPUBit;
  return DispatchKeySet(
      toRuntimePerBackendFunctionalityKey((keys & layouts).highestFunctionalityKey(), backend));
}

Storage view_on(Device device, const Storage& storage) {
  Storage owner = storage;
  // A captured kernel has only addresses, which keep nothing alive.
  if (const Allocation* allocation = Allocation::of(storage); allocation && capturing) {
    if (allocation->graph == capturing.get()) capturing->pool.push_back(storage);
    capturing->used.push_back(storage.getWeakStorageImpl());
    owner = {};
  }
  const auto release = [](void* owner) { delete static_cast<Storage*>(owner); };
  return Storage(Storage::use_byte_size_t(), storage.nbytes(),
                 DataPtr(storage.mutable_data(), new Storage(owner), release, device),
                 device.is_cuda() ? &card_allocator : GetCPUAllocator(), /*resizable=*/true);
}

// The same memory, as a tensor of the given device.
Tensor view_on(Device device, const Tensor& tensor) {
  const DispatchKeySet key = key_on(device, tensor.key_set());
  if (tensor.is_sparse()) {
    const auto& source = *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
    auto view = make_intrusive<at::SparseTensorImpl>(key, tensor.dtype());
    view->raw_resize_(source.sparse_dim(), source.dense_dim(), tensor.sizes());
    view->set_indices_and_values_unsafe(view_on(device, source.indices()), view_on(device, source.values()));
    view->set_coalesced(source.coalesced());
    return Tensor(std::move(view));
  }
  if (tensor.layout() != kStrided) {
    const auto& source = *static_cast<at::SparseCsrTensorImpl*>(tensor.unsafeGetTensorImpl());
    auto view = make_intrusive<at::SparseCsrTensorImpl>(key, device, tensor.layout(), tensor.dtype());
    view->set_member_tensors(view_on(device, source.compressed_indices()),
                             view_on(device, source.plain_indices()), view_on(device, source.values()),
                             tensor.sizes());
    return Tensor(std::move(view));
  }
  const DispatchKeySet is_zero = tensor.key_set() & DispatchKeySet(DispatchKey::ZeroTensor);
  auto view = make_intrusive<TensorImpl>(view_on(device, tensor.storage()), key | is_zero, tensor.dtype());
  view->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  view->_set_neg(tensor.is_neg());
  view->_set_conj(tensor.is_conj());
  return Tensor(std::move(view));
}

// Moves what a CPU kernel allocated into the card's memory.
Storage copy_to_card(const Storage& storage) {
  Storage copy(Storage::use_byte_size_t(), storage.nbytes(), &card_allocator, /*resizable=*/true);
  if (storage.nbytes()) std::memcpy(copy.mutable_data(), storage.data(), storage.nbytes());
  return copy;
}

}  // namespace
