// Gives CUDA tensors their values. Each of aten's CUDA kernels is replaced by one that
//   1. runs the real kernel as a DryRun, which makes its real checks, allocations, launches, waits
//      and generator updates, and computes nothing; and then
//   2. runs the CPU's kernel over the same memory, and copies its results into the real outputs.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/PhiloxRNGEngine.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <ctime>
#include <set>

#include "rehearsal.h"
#include "substitutes.h"

namespace torch::jit {
void overrideCanFuseOnGPU(bool);  // its header would double the time of the build
}

namespace rehearsal {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using c10::Stack;

// These need no kernel, or only cudaMemcpy. Views are left alone too.
const std::set<std::string> kLeftAlone = {"empty",
                                          "empty_strided",
                                          "resize_",
                                          "set_",
                                          "record_stream",
                                          "is_set_to",
                                          "_local_scalar_dense",
                                          "_efficientzerotensor",
                                          "_fused_sdp_choice",
                                          "_assert_tensor_metadata"};

// These have no kernel of their own for CUDA, and yet launch one.
const std::set<std::string> kHidden = {"aten::copy_", "aten::convolution"};

// Sparse kernels decide their outputs' shapes as they go, so the CPU's are run in their place.
// The other sparse ops are made of dense ones.
const std::set<std::string> kSparse = {
    "aten::add.out",      "aten::mul.out",     "aten::_coalesce",
    "aten::addmm",        "aten::addmm.out",   "aten::addmm_",
    "aten::index_select", "aten::sparse_mask", "aten::_sparse_sum_backward"};

// In counts mode, results that are no larger are still computed, so that losses stay finite.
constexpr int64_t kTiny = 1;

// The value, with the function applied to each tensor in it.
template <class Function>
IValue map(const IValue& value, Function&& function) {
  if (value.isTensor())
    return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map(item, function));
  return list;
}

template <class Function>
void visit(const IValue& value, Function&& function) {
  if (value.isTensor() && value.toTensor().defined()) function(value.toTensor());
  if (value.isList())
    for (const IValue& item : value.toListRef()) visit(item, function);
}

// Applies the function to the tensors of two values of one structure, in pairs.
template <class Function>
void visit_pairs(const IValue& a, const IValue& b, Function&& function) {
  if (a.isTensor() && a.toTensor().defined() && b.isTensor() && b.toTensor().defined())
    function(a.toTensor(), b.toTensor());
  if (a.isList())
    for (size_t i = 0; i < a.toListRef().size(); i++)
      visit_pairs(a.toListRef()[i], b.toListRef()[i], function);
}

Tensor sparse_like(const Tensor& model, const Tensor& indices, const Tensor& values) {
  return at::_sparse_coo_tensor_with_dims_and_tensors(
      model.sparse_dim(), model.dense_dim(), model.sizes(), indices, values,
      values.options().layout(at::kSparse), model.is_coalesced());
}

// A CPU tensor over a CUDA tensor's memory. It does not keep that alive.
Tensor twin(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  if (tensor.is_sparse())
    return sparse_like(tensor, twin(tensor._indices()), twin(tensor._values()));
  c10::Storage storage({}, tensor.storage().nbytes(), {host_of(tensor.storage().data()), at::kCPU},
                       c10::GetCPUAllocator(), /*resizable=*/true);
  Tensor result = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                      tensor.storage_offset());
  result._set_conj(tensor.is_conj());
  result._set_neg(tensor.is_neg());
  return result;
}

// A copy in memory from torch's CUDA allocator, made without a transfer being counted.
Tensor adopt(const Tensor& tensor, c10::Device device) {
  if (tensor.is_sparse())
    return sparse_like(tensor, adopt(tensor._indices(), device), adopt(tensor._values(), device));
  Tensor result = at::empty_like(tensor, tensor.options().device(device));
  twin(result).copy_(tensor);
  return result;
}

Span span_of(const Tensor& tensor, bool is_written) {
  if (tensor.is_sparse()) return span_of(tensor._values(), is_written);
  if (!tensor.numel()) return {};
  size_t last = 0;
  for (int64_t d = 0; d < tensor.dim(); d++) last += (tensor.size(d) - 1) * tensor.stride(d);
  return {tensor.const_data_ptr(), (last + 1) * tensor.itemsize(), is_written};
}

// Hides the stand-in's work from autograd, autocast, modes and the profiler, and times it.
class Offstage {
 public:
  explicit Offstage(int device) : device_(device) {}
  ~Offstage() { count(device_, kStandInNanos, thread_nanos() - start_); }

 private:
  static int64_t thread_nanos() {
    timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1'000'000'000 + time.tv_nsec;
  }

  const int device_;
  const int64_t start_ = thread_nanos();
  const at::DisableRecordFunctionGuard unrecorded_;
  const c10::impl::ForceDispatchKeyGuard keys_{
      c10::default_included_set,
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

// A CPU generator that stands for one state of a CUDA generator.
at::Generator generator_at(const at::PhiloxCudaState& state) {
  const auto read = [&](at::PhiloxCudaState::Payload payload) {
    return state.captured_ ? *reinterpret_cast<uint64_t*>(host_of(payload.ptr)) : payload.val;
  };
  at::Philox4_32 philox(read(state.seed_), 0, (read(state.offset_) + state.offset_intragraph_) / 4);
  at::Generator generator = at::detail::createCPUGenerator();
  at::mt19937 engine;  // all its words are set, as its seed has only 32 bits
  auto data = engine.data();
  for (uint32_t& word : data.state_) word = philox();
  engine.set_data(data);
  generator.get<at::CPUGeneratorImpl>()->set_engine(engine);
  return generator;
}

class StandIn : public c10::OperatorKernel {
 public:
  StandIn(const c10::OperatorHandle& op, DispatchKey key)
      : op_(op),
        real_(op.getComputedKernelForDispatchKey(key)),
        name_(c10::toString(op.operator_name())),
        is_sparse_(key == DispatchKey::SparseCUDA),
        is_copy_(name_ == "aten::copy_"),
        is_foreach_(name_.starts_with("aten::_foreach_")),
        is_nonzero_(name_.starts_with("aten::nonzero")),
        is_dropout_(name_ == "aten::native_dropout"),
        substitute_(host_code_for(name_)) {
    for (const char* part : {"softmax", "_norm", "convolution", "mm", "_thnn_fused"})
      is_widened_ |=
          name_.find(part) != std::string::npos && name_.find("_normal") == std::string::npos;
    for (size_t i = 0; i < arguments().size(); i++)
      if (arguments()[i].name() == "generator") generator_index_ = i;
  }

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet keys, Stack* stack) {
    if (DryRun* outer = DryRun::current()) {
      // Inside a real kernel. Indexing by a mask needs the true number of its hits.
      if (!is_nonzero_ || outer->last.stream) return run_real(keys, *stack);
    }
    const Stack args(stack->end() - arguments().size(), stack->end());
    const auto [device, is_one_device] = locate(args);
    // A list that spans devices is taken apart by torch, and the parts come back here.
    if (is_foreach_ && !is_one_device) return run_real(keys, *stack);
    stack->resize(stack->size() - args.size());
    for (IValue& result : run(keys, args, device, is_one_device))
      stack->push_back(std::move(result));
  }

 private:
  using Philox = std::optional<at::PhiloxCudaState>;

  const std::vector<c10::Argument>& arguments() const { return op_.schema().arguments(); }
  const std::vector<c10::Argument>& returns() const { return op_.schema().returns(); }
  static bool is_written(const c10::Argument& argument) {
    return argument.alias_info() && argument.alias_info()->isWrite();
  }

  // BatchNorm's ops update the running statistics in training, but don't declare that they do.
  bool writes(const Stack& args, size_t index) const {
    if (!arguments()[index].name().starts_with("running_")) return is_written(arguments()[index]);
    if (name_.find("backward") != std::string::npos || name_.ends_with("no_training")) return false;
    for (size_t i = 0; i < args.size(); i++)
      if (arguments()[i].name() == "training") return args[i].toBool();
    return true;
  }

  // The op's GPU, and whether all its operands are there. CPU scalars may go anywhere.
  static std::pair<c10::Device, bool> locate(const Stack& args) {
    c10::Device device(at::kCUDA);
    bool is_one = true;
    for (const IValue& arg : args) {
      if (arg.isDevice() && arg.toDevice().is_cuda()) device = arg.toDevice();
      visit(arg, [&](const Tensor& tensor) {
        TORCH_CHECK(!tensor.is_cuda() || tensor.is_sparse() || tensor.has_storage(),
                    "cuda-rehearsal does not compute on the layout ", tensor.layout());
        if (tensor.is_cuda() && !device.has_index()) device = tensor.device();
        is_one &= tensor.is_cuda() ? tensor.device() == device : tensor.dim() == 0;
      });
    }
    return {device.has_index() ? device : c10::Device(at::kCUDA, c10::cuda::current_device()),
            is_one};
  }

  void run_real(c10::DispatchKeySet keys, Stack& stack) const {
    substitute_ ? substitute_(stack) : real_.callBoxed(op_, keys, &stack);
  }

  Stack run(c10::DispatchKeySet keys, const Stack& args, c10::Device device,
            bool is_one_device) const {
    Stack results = args;
    Philox philox;
    Stamp stamp;
    bool is_blind = false;
    {
      static std::recursive_mutex one_draw_at_a_time;
      std::unique_lock lock(one_draw_at_a_time, std::defer_lock);
      if (generator_index_ || is_dropout_) lock.lock(), philox = philox_for(args, device);
      DryRun dry_run;
      try {
        if (is_sparse_) {
          TORCH_CHECK(is_one_device, "Expected all tensors to be on the same device, in ", name_);
          dry_run.is_blind = true;
          results = outputs_among(args);
        } else {
          run_real(keys, results);
        }
      } catch (const c10::OutOfMemoryError&) {
        throw;
      } catch (const std::exception&) {
        // Host code that was told something untrue may object to it. The CPU's kernel decides.
        const bool is_captured = dry_run.last.stream && is_capturing(dry_run.last.stream);
        if (!dry_run.is_blind || !is_one_device || is_captured) throw;
        results = outputs_among(args);
      }
      if (dry_run.is_blind && !dry_run.last.stream) launch_on(device);
      stamp = std::move(dry_run.last);
      is_blind = dry_run.is_blind;
    }
    if (!stamp.stream) return results;  // nothing was queued, so nothing is to be computed
    if (DryRun* outer = DryRun::current())
      outer->last = stamp;
    else
      count(device.index(), kOps);
    if (!computes_values() && !is_blind && !is_needed_for_counts(args, results)) {
      if (is_capturing(stamp.stream)) submit(stamp, name_.c_str(), {}, nullptr);
      return results;
    }

    const Offstage offstage(device.index());
    std::string race;
    if (is_capturing(stamp.stream)) {
      TORCH_CHECK(!is_blind, "cuda-rehearsal cannot capture ", name_);
      const Stack inputs = twins(args, /*freeze_scalars=*/true), outputs = twins(results, false);
      submit(stamp, name_.c_str(), spans(args, results), [=, this] {
        const Offstage offstage(device.index());
        const Stack values = compute(inputs, philox);
        for (size_t i = 0; i < values.size(); i++)
          if (!is_written(returns()[i])) visit_pairs(outputs[i], values[i], copy_if_same_shape);
      });
    } else {
      race = submit(stamp, name_.c_str(), spans(args, {}), [&] {
        const Stack inputs = twins(args, false), values = compute(inputs, philox);
        for (size_t i = 0; i < args.size(); i++)
          if (is_written(arguments()[i])) visit_pairs(args[i], inputs[i], follow_reshaping);
        for (size_t i = 0; i < values.size(); i++)
          if (!is_written(returns()[i])) results[i] = fill(results[i], values[i], device);
      });
      race += submit(stamp, name_.c_str(), spans({}, results), [] {});
      if (is_copy_ && args[0].toTensor().is_cpu() &&
          args[0].toTensor().is_non_overlapping_and_dense())
        deliver_late(stamp, args[0].toTensor().data_ptr(), args[0].toTensor().nbytes());
    }
    TORCH_CHECK(race.empty(), "cuda-rehearsal: ", race);
    return results;
  }

  // The state of the generator before the op. If it is a CPU's, the real kernel will refuse it.
  Philox philox_for(const Stack& args, c10::Device device) const {
    const bool is_given = generator_index_ && !args[*generator_index_].isNone();
    at::Generator generator = is_given ? args[*generator_index_].toGenerator()
                                       : at::cuda::detail::getDefaultCUDAGenerator(device.index());
    if (!generator.device().is_cuda()) return std::nullopt;
    const c10::cuda::CUDAGuard guard(device);
    const std::lock_guard lock(generator.mutex());
    return generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(0);
  }

  // The results that are arguments too, and None for the others.
  Stack outputs_among(const Stack& args) const {
    Stack results(returns().size());
    for (size_t i = 0; i < results.size(); i++)
      for (size_t j = 0; j < args.size(); j++)
        if (is_written(returns()[i]) && returns()[i].alias_info() && arguments()[j].alias_info() &&
            *returns()[i].alias_info() == *arguments()[j].alias_info())
          results[i] = args[j];
    return results;
  }

  // Counts mode computes integers, which decide shapes and branches, and arithmetic on scalars.
  // A scalar that is not computed becomes 1. Other results are left as the allocator found them.
  bool is_needed_for_counts(const Stack& args, const Stack& results) const {
    bool has_large_input = false, has_float_output = false;
    const auto is_float = [](const Tensor& x) { return x.is_floating_point() || x.is_complex(); };
    const auto each_output = [&](auto&& function) {
      for (size_t i = 0; i < args.size(); i++)
        if (is_written(arguments()[i])) visit(args[i], function);
      for (const IValue& result : results) visit(result, function);
    };
    for (const IValue& arg : args)
      visit(arg, [&](const Tensor& x) { has_large_input |= x.numel() > kTiny; });
    each_output([&](const Tensor& x) { has_float_output |= is_float(x); });
    if (!has_large_input || !has_float_output) return true;
    each_output([&](const Tensor& x) {
      if (x.numel() > kTiny || !x.is_cuda()) return;
      const Offstage offstage(x.get_device());
      twin(x).fill_(1);
    });
    return false;
  }

  std::vector<Span> spans(const Stack& args, const Stack& results) const {
    std::vector<Span> all;
    for (size_t i = 0; i < args.size(); i++)
      visit(args[i], [&](const Tensor& x) { all.push_back(span_of(x, writes(args, i))); });
    for (size_t i = 0; i < results.size(); i++)
      if (!is_written(returns()[i]))
        visit(results[i], [&](const Tensor& x) { all.push_back(span_of(x, true)); });
    return all;
  }

  // A graph holds the values that CPU scalars had when it was captured.
  Stack twins(const Stack& values, bool freeze_scalars) const {
    std::unordered_map<const void*, Tensor> made;
    const auto twin_once = [&](const Tensor& tensor) {
      Tensor& result = made[tensor.unsafeGetTensorImpl()];
      if (result.defined()) return result;
      if (tensor.is_cuda() || !freeze_scalars || is_copy_) return result = twin(tensor);
      result = tensor.clone();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
        result.unsafeGetTensorImpl()->set_wrapped_number(true);
      return result;
    };
    Stack result;
    for (const IValue& value : values)
      result.push_back(value.isDevice() ? c10::Device(at::kCPU) : map(value, twin_once));
    return result;
  }

  Stack compute(const Stack& inputs, const Philox& philox) const {
    if (is_dropout_) return dropout(inputs, generator_at(*philox));
    Stack stack = inputs;
    if (philox) stack[*generator_index_] = generator_at(*philox);
    if (is_widened_) return compute_widened(std::move(stack));
    try {
      op_.callBoxed(stack);
    } catch (const c10::NotImplementedError&) {  // the CPU lacks some kernels for 16-bit floats
      stack = inputs;
      if (philox) stack[*generator_index_] = generator_at(*philox);
      return compute_widened(std::move(stack));
    }
    return stack;
  }

  // With 16-bit floats as float32, which is how the GPU accumulates and keeps statistics.
  Stack compute_widened(const Stack& inputs) const {
    Stack wide;
    for (size_t i = 0; i < inputs.size(); i++) {
      const std::string& name = arguments()[i].name();
      if (name == "half_to_float")
        wide.push_back(false);
      else if (name.ends_with("dtype") && inputs[i].isInt() && is_narrow(inputs[i].toScalarType()))
        wide.push_back(at::kFloat);
      else
        wide.push_back(map(inputs[i], [](const Tensor& x) {
          return is_narrow(x.scalar_type()) ? x.to(at::kFloat) : x;
        }));
    }
    Stack stack = wide;
    op_.callBoxed(stack);
    for (size_t i = 0; i < inputs.size(); i++)
      if (writes(inputs, i))
        visit_pairs(inputs[i], wide[i],
                    [](const Tensor& to, const Tensor& from) { to.resize_as_(from).copy_(from); });
    return stack;
  }

  static bool is_narrow(at::ScalarType type) { return type == at::kHalf || type == at::kBFloat16; }

  static void copy_if_same_shape(const Tensor& to, const Tensor& from) {
    if (to.sizes() == from.sizes()) to.copy_(from);
  }

  // The CPU's kernel resizes an output whose size the real one could not know.
  static void follow_reshaping(const Tensor& real, const Tensor& written) {
    if (real.is_sparse()) {
      const Tensor copy = adopt(written, real.device());
      real.sparse_resize_and_clear_(copy.sizes(), copy.sparse_dim(), copy.dense_dim());
      set_sparse_parts(real, copy);
    } else if (real.is_cuda() &&
               (real.sizes() != written.sizes() || real.strides() != written.strides() ||
                (real.numel() && host_of(real.const_data_ptr()) != written.const_data_ptr()))) {
      const Tensor values = written.clone();
      twin(real.resize_(values.sizes())).copy_(values);
    }
  }

  // The real result with the CPU's values, or a new one where the real kernel got its size wrong.
  static IValue fill(const IValue& real, const IValue& value, c10::Device device) {
    if (real.isTensorList() && real.toListRef().size() == value.toListRef().size()) {
      c10::List<Tensor> list;
      for (size_t i = 0; i < real.toListRef().size(); i++)
        list.push_back(fill(real.toListRef()[i], value.toListRef()[i], device).toTensor());
      return list;
    }
    if (!real.isTensor()) return map(value, [&](const Tensor& x) { return adopt(x, device); });
    const Tensor &to = real.toTensor(), &from = value.toTensor();
    if (!to.defined() || !from.defined()) return real;
    if (to.sizes() != from.sizes() || to.is_sparse())
      return adopt(from.to(to.scalar_type()), device);
    twin(to).copy_(from);
    return real;
  }

  const c10::OperatorHandle op_;
  const c10::SafeKernelFunction real_;
  const std::string name_;
  const bool is_sparse_, is_copy_, is_foreach_, is_nonzero_, is_dropout_;
  const HostCode substitute_;
  bool is_widened_ = false;
  std::optional<size_t> generator_index_;
};

bool needs_stand_in(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  for (const auto& result : op.schema().returns())
    if (result.alias_info() && !result.alias_info()->isWrite()) return false;
  return kHidden.count(c10::toString(op.operator_name())) ||
         (op.hasKernelForDispatchKey(DispatchKey::CUDA) &&
          !kLeftAlone.count(name.substr(strlen("aten::"))));
}

void replace(const c10::OperatorHandle& op, DispatchKey key) {
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<StandIn>(op, key));
  new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(  // for good
      op.operator_name(), key, std::move(kernel), std::nullopt, nullptr, "cuda-rehearsal"));
}

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" void rehearsal_redirect() {
  Silence silence;  // torch warns that kernels are overridden
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    if (needs_stand_in(*op)) replace(*op, DispatchKey::CUDA);
    if (kSparse.count(c10::toString(name))) replace(*op, DispatchKey::SparseCUDA);
  }
  auto& context = at::globalContext();
  context.setUserEnabledCuDNN(false);
  context.setSDPUseCuDNN(false);
  context.setSDPUseFlash(false);
  context.setSDPUseMemEfficient(false);
  torch::jit::overrideCanFuseOnGPU(false);  // TorchScript would generate kernels
}

}  // namespace rehearsal
