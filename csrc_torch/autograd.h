// Autograd registrations for ops that have no derivative.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

namespace serveops::torch_binding {

// Makes backward through the op `op_name` raise; torch's default only warns.
inline void register_no_derivative(torch::Library& library, const char* op_name) {
  library.impl(op_name, torch::dispatch(c10::DispatchKey::Autograd,
                                        torch::autograd::autogradNotImplementedFallback()));
}

// autogradNotImplementedFallback marks only results, and torch.compile rejects an op that returns
// the tensor that it mutates. So that tensor also passes through `_written_`, an identity op.
inline void define_write_marker(torch::Library& library) {
  library.def("_written_(Tensor(a!) tensor) -> Tensor(a!)");
  library.impl("_written_", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd,
                                            [](at::Tensor tensor) { return tensor; }));
  register_no_derivative(library, "_written_");
}

template <class Visit>
void for_each_written_tensor(const c10::OperatorHandle& op, const c10::Stack& stack,
                             Visit visit_tensor) {
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  const c10::IValue* value = &stack.end()[-std::ssize(arguments)];
  for (const c10::Argument& argument : arguments) {
    if (argument.alias_info()) visit_tensor(value->toTensor());
    ++value;
  }
}

inline void mark_writes_not_differentiable(const c10::OperatorHandle& op,
                                           c10::DispatchKeySet dispatch_keys, c10::Stack* stack) {
  for_each_written_tensor(op, *stack, [](const at::Tensor& written_tensor) {
    if (!written_tensor.requires_grad() || !c10::GradMode::is_enabled()) return;
    c10::Stack marker_stack{written_tensor};
    c10::Dispatcher::singleton()
        .findSchemaOrThrow("serveops::_written_", "")
        .callBoxed(marker_stack);
  });
  const at::AutoDispatchBelowAutograd guard;
  op.redispatchBoxed(dispatch_keys & c10::after_autograd_keyset, stack);
}

inline void bump_version(const c10::OperatorHandle& op, c10::DispatchKeySet dispatch_keys,
                         c10::Stack* stack) {
  for_each_written_tensor(op, *stack, [](const at::Tensor& written_tensor) {
    written_tensor.unsafeGetTensorImpl()->bump_version();
  });
  op.redispatchBoxed(dispatch_keys & c10::after_ADInplaceOrView_keyset, stack);
}

// Registers autograd for an op whose schema marks arguments as mutated. The op's results must be
// integer tensors.
inline void register_write_in_place(torch::Library& library, const char* op_name) {
  using torch::CppFunction;
  library.impl(op_name, torch::dispatch(
                            c10::DispatchKey::Autograd,
                            CppFunction::makeFromBoxedFunction<&mark_writes_not_differentiable>()));
  library.impl(op_name, torch::dispatch(c10::DispatchKey::ADInplaceOrView,
                                        CppFunction::makeFromBoxedFunction<&bump_version>()));
}

}  // namespace serveops::torch_binding
