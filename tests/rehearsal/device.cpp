// A CUDA back end for the CPU build of torch. Each op runs its CPU kernel on views of the same memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <map>
#include <mutex>
#include <set>

#include "memory.h"

namespace {

constexpr DispatchKeySet kAboveKernels =
    autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset;

bool is_attached = false, waits_are_errors = false, is_logging = false;
std::string launches;
std::mutex launches_mutex;
std::map<int64_t, std::shared_ptr<Graph>> graphs;

void log_launch(std::string_view name) {
  const std::lock_guard lock(launches_mutex);
  if (is_logging) launches.append(name).append("\n");
}

// The messages here start as torch's own do, so that one test serves this device and a card.
void wait_for_card(std::string_view name) {
  TORCH_CHECK(!capturing, "CUDA error: operation not permitted when stream is capturing: ", name);
  TORCH_CHECK(!waits_are_errors, "called a synchronizing CUDA operation: ", name);
}

// A generator that only ops on the card accept.
struct CardGenerator : GeneratorImpl {
  at::Generator on_host;

  explicit CardGenerator(at::Generator on_host)
      : GeneratorImpl(kCard, DispatchKeySet(DispatchKey::CUDA)), on_host(std::move(on_host)) {}
  void set_current_seed(uint64_t seed) override { on_host.set_current_seed(seed); }
  uint64_t current_seed() const override { return on_host.current_seed(); }
  uint64_t seed() override { return on_host.seed(); }
  void set_offset(uint64_t offset) override { on_host.set_offset(offset); }
  uint64_t get_offset() const override { return on_host.get_offset(); }
  void set_state(const TensorImpl& state) override { on_host.unsafeGetGeneratorImpl()->set_state(state); }
  intrusive_ptr<TensorImpl> get_state() const override {
    return on_host.unsafeGetGeneratorImpl()->get_state();
  }
  GeneratorImpl* clone_impl() const override { return new CardGenerator(on_host.clone()); }
};

// One device with one stream, whose work is always done.
struct CardGuard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device) const override { return kCard; }
  Device getDevice() const override { return kCard; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, kCard); }
  Stream getDefaultStream(Device) const override { return getStream(kCard); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(kCard); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

struct CardHooks : at::CUDAHooksInterface {
  explicit CardHooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return is_attached; }
  bool isAvailable() const override { return is_attached; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  at::Generator getNewGenerator(DeviceIndex) const override {
    return at::make_generator<CardGenerator>(at::detail::createCPUGenerator());
  }
};

// A CPU kernel may have resized the view that it wrote to.
void follow_view(const Tensor& tensor, const Tensor& view) {
  TensorImpl& target = *tensor.unsafeGetTensorImpl();
  if (tensor.layout() != kStrided) return target.shallow_copy_from(view_on(kCard, view).getIntrusivePtr());
  if (view.storage().data() != tensor.storage().data())
    target.set_storage_keep_dtype(copy_to_card(view.storage()));
  if (view.sizes() != tensor.sizes() || view.strides() != tensor.strides())
    target.set_sizes_and_strides(view.sizes(), view.strides(), view.storage_offset());
}

// Replaces each tensor of an argument or result by change(tensor).
template <class Change>
void change_tensors(IValue& value, Change change) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = change(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      IValue item = list.get(i);
      change_tensors(item, change);
      list.set(i, item);
    }
    value = list;
  }
}

// A call of a torch op on the card.
class Call {
 public:
  Call(const OperatorHandle& op, Stack& stack)
      : schema_(op.schema()),
        name_(std::string_view(schema_.name()).substr(schema_.name().rfind(':') + 1)),
        stack_(stack),
        first_(stack.size() - schema_.arguments().size()) {}

  // The arguments, or after the kernel the results.
  Stack values() const { return {stack_.begin() + first_, stack_.end()}; }

  bool is_view() const {
    const AliasInfo* alias = schema_.returns().empty() ? nullptr : schema_.returns()[0].alias_info();
    return (alias && !alias->isWrite()) || name_ == "resize_" || name_ == "set_" || name_ == "is_set_to";
  }

  // Whether the host must wait for the card: for a value, for the size of a result, or for a copy.
  bool waits() const {
    static const std::set<std::string_view> kAlways{"_local_scalar_dense",
                                                    "equal",
                                                    "nonzero",
                                                    "masked_select",
                                                    "_unique",
                                                    "_unique2",
                                                    "unique_dim",
                                                    "unique_consecutive",
                                                    "bincount",
                                                    "_linalg_eigh",
                                                    "_linalg_svd",
                                                    "_coalesce"};
    // A graph would go on reading host memory that is long freed, so it cannot hold a non-blocking copy
    // either.
    if (name_ == "copy_") return is_transfer() && tensor(0).numel() && (capturing || !argument(2).toBool());
    if (name_ == "repeat_interleave") return argument(1).isNone();
    if (!takes_indices()) return kAlways.contains(name_);
    const bool puts_host_number = name_ != "index" && tensor(2).is_cpu();
    for (const IValue& item : argument(1).toListRef()) {
      if (!item.isTensor() || !item.toTensor().defined()) continue;
      // One number put under a mask is a masked fill.
      if (item.toTensor().scalar_type() == kBool) return !puts_host_number || item.toTensor().is_cpu();
      if (item.toTensor().is_cpu()) return true;
    }
    return puts_host_number;
  }

  void move_arguments_to_host() {
    for (size_t i = 0; i < schema_.arguments().size(); ++i) {
      const AliasInfo* alias = schema_.arguments()[i].alias_info();
      const bool is_written = alias && alias->isWrite();
      IValue& value = stack_[first_ + i];
      const bool is_list = value.isList();
      change_tensors(value, [&](const Tensor& given) {
        const bool is_number = given.dim() == 0 && !is_written && !is_list;
        const bool is_index = is_list && takes_indices();
        TORCH_CHECK(given.is_cuda() || name_ == "copy_" || is_number || is_index,
                    "Expected all tensors to be on the same device, but ", name_, " got ",
                    schema_.arguments()[i].name(), " on the CPU");
        Tensor view = given.is_cuda() ? view_on(kHost, given) : given;
        if (is_written) written_.emplace_back(given, view);
        return view;
      });
      if (value.isDevice()) value = kHost;
      if (value.isGenerator() && value.toGenerator().defined()) {
        const at::Generator generator = value.toGenerator();
        TORCH_CHECK(generator.device().is_cuda(),
                    "Expected a 'cuda' device type for generator but found 'cpu'");
        value = static_cast<CardGenerator*>(generator.unsafeGetGeneratorImpl())->on_host;
      }
    }
  }

  void move_results_to_card() {
    for (const auto& [given, view] : written_)
      if (given.is_cuda()) follow_view(given, view);
    for (size_t i = first_; i < stack_.size(); ++i) {
      change_tensors(stack_[i], [&](const Tensor& result) {
        for (const auto& [given, view] : written_)
          if (view.is_same(result)) return given;
        Tensor moved = view_on(kCard, result);
        if (result.layout() == kStrided && !is_view() && !result._is_zerotensor())
          moved.unsafeGetTensorImpl()->set_storage_keep_dtype(copy_to_card(result.storage()));
        return moved;
      });
    }
  }

 private:
  const IValue& argument(size_t index) const { return stack_[first_ + index]; }
  const Tensor& tensor(size_t index) const { return argument(index).toTensor(); }
  bool is_transfer() const { return tensor(0).is_cuda() != tensor(1).is_cuda(); }
  bool takes_indices() const { return name_ == "index" || name_ == "_index_put_impl_"; }

  const FunctionSchema& schema_;
  const std::string_view name_;
  Stack& stack_;
  const size_t first_;
  std::vector<std::pair<Tensor, Tensor>> written_;
};

std::vector<Tensor> tensors_of(Stack values) {
  std::vector<Tensor> tensors;
  for (IValue& value : values)
    change_tensors(value, [&](const Tensor& x) { return tensors.emplace_back(x); });
  return tensors;
}

// Adds a finished call to the graph, as a step that computes it again into the same results.
void capture(const OperatorHandle& op, DispatchKeySet host_key, Stack arguments, const Stack& results) {
  Call(op, arguments).move_arguments_to_host();
  std::vector<Tensor> targets = tensors_of(results);
  for (Tensor& target : targets) target = view_on(kHost, target);
  capturing->steps.push_back([op, host_key, arguments, targets] {
    Stack stack = arguments;
    op.redispatchBoxed(host_key, &stack);
    const std::vector<Tensor> computed = tensors_of(stack);
    for (size_t i = 0; i < targets.size(); ++i)
      if (!computed[i]._is_zerotensor()) targets[i].copy_(computed[i]);
  });
}

void run_on_host(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  const DispatchKeySet host_key = key_on(kHost, keys);
  Call call(op, *stack);
  // The kernel of a dense view reads no memory, and serves any device.
  if (call.is_view() && host_key.has(DispatchKey::CPU)) return op.redispatchBoxed(host_key, stack);
  if (call.waits()) wait_for_card(op.schema().name());
  if (!call.is_view()) log_launch(op.schema().name());
  const impl::ExcludeDispatchKeyGuard below(kAboveKernels);
  Stack arguments = capturing ? call.values() : Stack();
  call.move_arguments_to_host();
  op.redispatchBoxed(host_key, stack);
  call.move_results_to_card();
  if (capturing) capture(op, host_key, std::move(arguments), call.values());
}

void end_capture() {
  for (const Storage& storage : capturing->pool) Allocation::of(storage)->poison();
  capturing = nullptr;
}

void replay(int64_t graph, int64_t first_step, int64_t end_step) {
  for (const auto& storage : graphs.at(graph)->used)
    TORCH_CHECK(!storage.expired(), "a CUDA graph uses memory that has been freed");
  const impl::ExcludeDispatchKeyGuard below(kAboveKernels);
  for (int64_t i = first_step; i < end_step; ++i) graphs.at(graph)->steps[i]();
}

torch::CppFunction host_kernel() { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); }

Tensor empty(IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device>,
             std::optional<bool>, std::optional<MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &card_allocator, DispatchKeySet(DispatchKey::CUDA),
                                   dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> dtype,
                     std::optional<Layout>, std::optional<Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &card_allocator, DispatchKeySet(DispatchKey::CUDA),
                                           dtype_or_default(dtype));
}

// The card has a kernel for each op that the CPU has one for. A fallback would lose to the ops' defaults.
void add_kernels(torch::Library& library, DispatchKey host_key) {
  Dispatcher& dispatcher = Dispatcher::singleton();
  for (const OperatorName& name : dispatcher.getAllOpNames()) {
    const bool allocates = name.name == "aten::empty" || name.name == "aten::empty_strided";
    if (!name.name.starts_with("aten::") || (allocates && host_key == DispatchKey::CPU)) continue;
    if (dispatcher.findOp(name)->hasKernelForDispatchKey(host_key))
      library.impl(toString(name).c_str(), host_kernel());
  }
}

}  // namespace

REGISTER_ALLOCATOR(kCUDA, &card_allocator)
C10_REGISTER_GUARD_IMPL(CUDA, CardGuard);
namespace at {
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, CardHooks)
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  add_kernels(library, DispatchKey::CPU);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", host_kernel());
}
TORCH_LIBRARY_IMPL(aten, SparseCUDA, library) { add_kernels(library, DispatchKey::SparseCPU); }
TORCH_LIBRARY_IMPL(aten, SparseCsrCUDA, library) { add_kernels(library, DispatchKey::SparseCsrCPU); }

// What the Python files call.
TORCH_LIBRARY(rehearsal, library) {
  library.def("view_on_host(Tensor tensor) -> Tensor",
              [](const Tensor& tensor) { return view_on(kHost, tensor); });
  library.def("is_overrun(Tensor tensor) -> bool", [](const Tensor& tensor) {
    const Allocation* allocation = Allocation::of(tensor.storage());
    return allocation && allocation->is_overrun();
  });
  library.def("attach", [](bool attached) { is_attached = attached; });
  library.def("forbid_waits", [](bool forbidden) { waits_are_errors = forbidden; });
  library.def("allocated_bytes", []() -> int64_t { return allocated_bytes; });
  library.def("start_log", [] { launches.clear(), is_logging = true; });
  library.def("log_launch", log_launch);
  library.def("finish_log", [] { return is_logging = false, launches; });
  library.def("begin_capture", [](int64_t graph) { capturing = graphs[graph] = std::make_shared<Graph>(); });
  library.def("captured_steps", []() -> int64_t { return capturing->steps.size(); });
  library.def("end_capture", end_capture);
  library.def("replay", replay);
  library.def("forget_graphs", [] { graphs.clear(); });
}
