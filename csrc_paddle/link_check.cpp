// Linked on its own, with no symbol left undefined.
#include "csrc_paddle/libpaddle.h"

[[gnu::used]] const auto kCheckTensor = &paddle::pybind::PyCheckTensor;
[[gnu::used]] const auto kCastToTensor = &paddle::pybind::CastPyArg2Tensor;
[[gnu::used]] const auto kWrapTensor = &paddle::pybind::ToPyObject;
[[gnu::used]] const auto kTranslateException = &paddle::pybind::ThrowExceptionToPython;
[[gnu::used]] const auto kRegisterOps = &paddle::framework::RegisterOperatorWithMetaInfoMap;
