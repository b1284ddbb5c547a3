// Lists what Paddle holds for each custom op: name | inputs | attributes | outputs | writes.
#include <map>

#include "paddle/phi/api/ext/op_meta_info.h"

using Meta = paddle::OpMetaInfoHelper;

static std::string format_column(const std::vector<std::string>& names) {
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : ", ") + name;
  return " " + text + " |";
}

extern "C" const char* list_registrations() {
  static std::string text;
  for (const auto& [name, ops] : paddle::OpMetaInfoMap::Instance().GetMap()) {
    for (const paddle::OpMetaInfo& op : ops) {
      text += Meta::GetOpName(op) + " |" + format_column(Meta::GetInputs(op)) +
              format_column(Meta::GetAttrs(op)) + format_column(Meta::GetOutputs(op));
      const auto& writes = Meta::GetInplaceMap(op);
      for (const auto& [input, output] : std::map(writes.begin(), writes.end())) {
        text += " " + input + "->" + output;
      }
      text += "\n";
    }
  }
  return text.c_str();
}
