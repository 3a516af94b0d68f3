// The fields of `GrowSettings` in jaxboost/kernels/interface.py, found by name so that they are declared only there.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "custom_call.h"

namespace jaxboost {

class Settings {
 public:
  // `names` has a word for each of `values`, with a space between two.
  Settings(std::string_view names, const xla::ffi::RemainingArgs& values) {
    for (size_t i = 0; i < values.size(); ++i) {
      const std::string_view name = names.substr(0, names.find(' '));
      names.remove_prefix(std::min(name.size() + 1, names.size()));
      fields_.emplace_back(name, *Checked(values.get<xla::ffi::BufferR0<xla::ffi::F32>>(i)).typed_data());
    }
  }

  float operator[](std::string_view wanted) const {
    for (const auto& [name, value] : fields_) {
      if (name == wanted) return value;
    }
    throw std::invalid_argument("jaxboost_grow: no setting is called " + std::string(wanted));
  }

  // A setting for which 0 means no limit, as an integer up to `most`.
  int Limit(std::string_view name, int most) const {
    const float value = (*this)[name];
    return value >= 1 && value < most ? static_cast<int>(value) : most;
  }

 private:
  std::vector<std::pair<std::string_view, float>> fields_;
};

}  // namespace jaxboost
