// Parses one signature of csrc_common/ops.def for the bindings.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace serveops {

// The flags of the `devices` column of ops.def.
enum Device { CPU = 1, CUDA = 2, NPU = 4 };

struct Parameter {
  std::string type;   // Without `marks`: Tensor, Data, Size, SymInt, int, float, bool or Scalar.
  std::string marks;  // "?" if it is optional, or such as "(a!)" if it is written.
  std::string name, default_value;
  int revision;  // The first revision of the op that has this parameter, from 1.

  bool is_tensor() const { return type == "Tensor" || type == "Data"; }
  bool is_optional() const { return marks.ends_with('?'); }
  bool is_written() const { return marks.find('!') != std::string::npos; }
};

struct Signature {
  std::vector<Parameter> parameters;
  std::vector<std::string> results;

  [[gnu::noinline]] explicit Signature(std::string_view text) {
    const size_t arrow_index = text.find(") -> (");
    int revision = 1;
    for (std::string_view unparsed = text.substr(1, arrow_index - 1); !unparsed.empty();) {
      const size_t space_index = unparsed.find(' '), marks_index = unparsed.find_first_of("(? ");
      const std::string_view declaration = unparsed.substr(0, unparsed.find_first_of(",;"));
      const size_t equals_index = std::min(declaration.find('='), declaration.size());
      parameters.push_back(
          {std::string(declaration.substr(0, marks_index)),
           std::string(declaration.substr(marks_index, space_index - marks_index)),
           std::string(declaration.substr(space_index + 1, equals_index - space_index - 1)),
           std::string(declaration.substr(std::min(equals_index + 1, declaration.size()))),
           revision});
      revision += unparsed.substr(declaration.size()).starts_with(';');
      unparsed.remove_prefix(std::min(declaration.size() + 2, unparsed.size()));
    }
    for (std::string_view unparsed = text.substr(arrow_index + 6); unparsed.size() > 1;) {
      results.emplace_back(unparsed.substr(0, unparsed.find_first_of(",)")));
      unparsed.remove_prefix(std::min(results.back().size() + 2, unparsed.size()));
    }
  }
};

}  // namespace serveops
