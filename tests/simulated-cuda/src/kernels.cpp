// Runs the CPU's kernels in stream order.
//
// A launch must return its results' shapes at once, and compute nothing yet. So the kernel runs twice: at
// the launch on zeros, which shows the shapes and any error that does not depend on the elements, and on
// the real bytes when its stream gets there. An error then is a device-side assert.
#include "arguments.h"
#include "generator.h"
#include "mirror.h"

#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/DeviceGuard.h>

namespace sim {
namespace {
using torch::jit::Stack;

c10::DispatchKeySet host_keys(c10::DispatchKeySet keys) {
  using c10::DispatchKey;
  return c10::DispatchKeySet(keys.has(DispatchKey::Sparse) ? DispatchKey::SparseCPU : DispatchKey::CPU);
}

Stack run_on_host(const OperatorHandle &op, c10::DispatchKeySet keys, Stack arguments) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  op.redispatchBoxed(host_keys(keys), &arguments);
  return arguments;
}

// A launch reads its host operands before it returns.
Tensor snapshot(const Tensor &host) {
  Tensor copy = host.clone();
  if (host.unsafeGetTensorImpl()->is_wrapped_number()) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  return copy;
}

class Launch {
  const OperatorHandle &op;
  c10::DispatchKeySet keys;
  const Stack &arguments;
  Queue &queue = current_queue(-1);
  uint64_t seed = 0;

  const c10::Argument &argument(size_t i) const { return op.schema().arguments()[i]; }

  std::vector<Tensor> written() const {
    Stack values;
    for (size_t i = 0; i < arguments.size(); ++i)
      if (is_written(argument(i))) values.push_back(arguments[i]);
    return tensors_in(values);
  }

  Stack host_arguments(Mirror &mirror) const {
    for (const Tensor &tensor : written()) mirror.to_host(tensor, /*written=*/true);
    auto to_host = [&](const Tensor &tensor) { return tensor.is_cuda() ? mirror.to_host(tensor) : snapshot(tensor); };
    Stack values;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (argument(i).name() == "generator") {
        values.push_back(at::detail::createCPUGenerator(seed));
      } else {
        values.push_back(arguments[i].isDevice() ? Device(kCPU) : map_tensors(arguments[i], to_host));
      }
    }
    return values;
  }

  Stack card_results(Mirror &mirror, Stack results) const {
    for (const Tensor &tensor : written()) mirror.update(tensor);
    for (IValue &result : results) result = map_tensors(result, [&](const Tensor &t) { return mirror.to_card(t); });
    return results;
  }

  // The host must wait for a result that is a number, or whose shape depends on the elements.
  bool needs_elements() const {
    if (base_name(op) == "index") {
      auto is_mask = [](const Tensor &index) { return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte; };
      return std::ranges::any_of(tensors_in(arguments[1]), is_mask);
    }
    return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape) ||
           keys.has(c10::DispatchKey::Sparse);
  }

  // The results of a run on zeros. None if zeros do not suit the kernel, or do not tell all about its results.
  std::optional<Stack> trial(Mirror &zeros) const try {
    Stack results = run_on_host(op, keys, host_arguments(zeros));
    bool shaped = std::ranges::all_of(results, [](const IValue &value) { return value.isTensor() || value.isList(); });
    if (shaped && std::ranges::none_of(tensors_in(results), &Tensor::is_sparse)) return results;
    return {};
  } catch (const c10::Error &) {
    return {};
  }

  void queue_real_run(const Stack &results) const {
    Mirror real(Mirror::Real);
    Stack values = host_arguments(real);
    std::vector<Tensor> targets;
    for (const Tensor &result : tensors_in(results)) targets.push_back(real.to_host(result));
    enqueue(queue, [op = op, keys = keys, values, targets] {
      ++counters.kernels_run;
      std::vector<Tensor> made = tensors_in(run_on_host(op, keys, values));
      for (size_t i = 0; i < targets.size(); ++i) {
        const c10::Storage &to = targets[i].storage(), &from = made.at(i).storage();
        TORCH_CHECK(made[i].sizes() == targets[i].sizes() && from.nbytes() == to.nbytes(),
                    "the simulator does not know that the shape of ", full_name(op), " depends on the elements");
        if (to.nbytes() > 0 && to.data() != from.data()) memcpy(to.mutable_data(), from.data(), to.nbytes());
      }
    });
  }

public:
  Launch(const OperatorHandle &op, c10::DispatchKeySet keys, const Stack &arguments)
      : op(op), keys(keys), arguments(arguments) {
    if (auto position = op.schema().argumentIndexWithName("generator")) {
      const IValue &given = arguments[*position];
      at::Generator generator =
          given.isNone() ? at::globalContext().defaultGenerator({kCUDA, current_card}) : given.toGenerator();
      TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      seed = generator.get<Generator>()->next_kernel_seed();
    }
  }

  Stack run() const {
    ++counters.kernels;
    Mirror zeros(Mirror::Zeros), real(Mirror::Real);
    if (auto shapes = needs_elements() ? std::nullopt : trial(zeros)) {
      Stack results = card_results(zeros, *shapes);
      queue_real_run(results);
      return results;
    }
    synchronize(end_of(queue));
    ++counters.kernels_run;
    return card_results(real, run_on_host(op, keys, host_arguments(real)));
  }
};
} // namespace

void launch(const OperatorHandle &op, c10::DispatchKeySet keys, Stack *stack) try {
  Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  Device card = card_of(arguments);
  c10::DeviceGuard guard(card);
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  check_like_cuda(op, arguments, card);
  start_context(card.index());
  throw_if_failed();
  if (trace_level() > 1) std::cerr << c10::str("simcuda: ", full_name(op), " on ", card, "\n");
  for (IValue &result : Launch(op, keys, arguments).run()) stack->push_back(std::move(result));
} catch (const c10::Error &error) {
  if (trace_level()) std::cerr << c10::str("simcuda: ", full_name(op), " failed: ", error.what_without_backtrace(), "\n");
  throw;
}

void forward(const OperatorHandle &op, c10::DispatchKeySet keys, Stack *stack) {
  c10::DeviceGuard guard(card_of(torch::jit::last(*stack, op.schema().arguments().size())));
  op.redispatchBoxed(host_keys(keys), stack);
}
} // namespace sim
