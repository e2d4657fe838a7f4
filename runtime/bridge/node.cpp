// An autograd node whose backward pass is Rust's, and what such a pass needs of autograd.
#include "bridge.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <cstdlib>
#include <memory>
#include <unordered_set>

using torch::autograd::AutogradContext, torch::autograd::variable_list;

// `sys::node::List`.
struct List {
  at::Tensor *const *tensors;
  size_t count;

  operator variable_list() const {
    variable_list all;
    for (size_t i = 0; i < count; ++i) all.push_back(*tensors[i]);
    return all;
  }
};
static_assert(sizeof(List) == 16 && offsetof(List, count) == 8);

// Lends tensors to Rust as a `List`.
struct Lent {
  std::vector<at::Tensor *> pointers;

  Lent(variable_list &tensors) {
    for (at::Tensor &tensor : tensors) pointers.push_back(&tensor);
  }
  operator List() const { return {pointers.data(), pointers.size()}; }
};

// Rebinds `results` to the inputs' gradients. Returns null or a `malloc`ed message.
using Backward = char *(*)(const void *state, List saved, List gradients, List results);

struct Rule : torch::CustomClassHolder {
  std::unique_ptr<void, void (*)(void *)> state;
  Backward backward;
  size_t inputs;
  bool saves;

  Rule(void *state, void (*release)(void *), Backward backward, size_t inputs, bool saves)
      : state(state, release), backward(backward), inputs(inputs), saves(saves) {}
};

// Autograd passes over an argument that is no tensor and no list of them.
struct Arguments {
  variable_list saved, outputs;
  c10::intrusive_ptr<Rule> rule;
};

struct Typetorch : torch::autograd::Function<Typetorch> {
  static variable_list forward(AutogradContext *context, at::TensorList, const Arguments *call) {
    // An output that the loss does not use must pass on no gradient, and not one of zeros.
    context->set_materialize_grads(false);
    context->save_for_backward(call->saved);
    context->saved_data["rule"] = c10::IValue::make_capsule(call->rule);
    return call->outputs;
  }

  static variable_list backward(AutogradContext *context, variable_list gradients) {
    const Rule &rule = static_cast<Rule &>(*context->saved_data["rule"].toCapsule());
    // A node that has saved nothing serves any number of backward passes.
    variable_list saved = rule.saves ? context->get_saved_variables() : variable_list(), results(rule.inputs);
    rethrow(rule.backward(rule.state.get(), Lent(saved), Lent(gradients), Lent(results)));
    results.emplace_back();
    return results;
  }
};

// Gives `outputs`, which have no history and are no views, the node as their history. It owns `state` from the start.
extern "C" char *tt_attach_node(List inputs, List saved, List outputs, void *state, void (*release)(void *),
                                Backward backward) {
  return guarded([&] {
    Arguments call{saved, outputs, c10::make_intrusive<Rule>(state, release, backward, inputs.count, saved.count > 0)};
    variable_list linked = Typetorch::apply(at::TensorList(variable_list(inputs)), &call);
    for (size_t i = 0; i < outputs.count; ++i)
      TORCH_CHECK(linked[i].is_same(call.outputs[i]), "autograd made a copy of its own");
  });
}

// Rebinds `results` to the gradients of `inputs`. Those have a history if this thread is recording.
extern "C" char *tt_differentiate(List outputs, List gradients, List inputs, List results) {
  return guarded([&] {
    bool again = at::GradMode::is_enabled();
    variable_list found = torch::autograd::grad(outputs, inputs, gradients, again, again, /*allow_unused=*/true);
    for (size_t i = 0; i < results.count; ++i) *results.tensors[i] = found.at(i);
  });
}

// Calls `visit` with each leaf that a backward pass from `root` reaches.
extern "C" char *tt_each_leaf(const at::Tensor *root, void (*visit)(void *, at::Tensor *), void *context) {
  return guarded([&] {
    auto first = torch::autograd::impl::gradient_edge(*root).function;
    std::unordered_set<torch::autograd::Node *> seen{nullptr};
    for (std::vector waiting{first.get()}; !waiting.empty();) {
      torch::autograd::Node *node = waiting.back();
      waiting.pop_back();
      if (!seen.insert(node).second) continue;
      if (auto *leaf = dynamic_cast<torch::autograd::AccumulateGrad *>(node)) visit(context, &leaf->variable);
      for (const auto &edge : node->next_edges()) waiting.push_back(edge.function.get());
    }
  });
}

// The number of the next node that this thread records.
extern "C" uint64_t tt_next_node() noexcept { return at::sequence_number::peek(); }

struct Before final : torch::autograd::FunctionPreHook {
  std::shared_ptr<void> state;
  char *(*call)(const void *);

  Before(std::shared_ptr<void> state, char *(*call)(const void *)) : state(std::move(state)), call(call) {}
  variable_list operator()(const variable_list &gradients) override {
    rethrow(call(state.get()));
    return gradients;
  }
};

// Has the nodes from the number `first` on that made `tensors`, or their bases, `call` before any other hook. They own
// `state` from the start.
extern "C" char *tt_call_before(List tensors, uint64_t first, void *state, void (*release)(void *), char *(*call)(const void *)) {
  return guarded([&] {
    std::shared_ptr<void> shared(state, release);
    for (const at::Tensor &tensor : variable_list(tensors)) {
      for (const auto &node : {tensor.grad_fn(), (tensor.is_view() ? tensor._base() : tensor).grad_fn()}) {
        if (!node || node->sequence_nr() < first || node->sequence_nr() >= at::sequence_number::peek()) continue;
        auto &hooks = node->pre_hooks();
        auto *last = hooks.empty() ? nullptr : dynamic_cast<Before *>(hooks.front().get());
        if (!last || last->state != shared) hooks.insert(hooks.begin(), std::make_unique<Before>(shared, call));
      }
    }
  });
}

extern "C" void tt_rebind(at::Tensor *handle, const at::Tensor *tensor) noexcept { *handle = *tensor; }
