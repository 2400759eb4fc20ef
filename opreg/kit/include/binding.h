// The values that Python passes to a native kernel. Only tvm-ffi's C interface is used: its C++ one triples a build.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

namespace opreg {

// A tensor argument, or None.
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(const DLTensor* tensor) : tensor_(tensor) {}
  explicit operator bool() const { return tensor_ != nullptr; }
  const DLTensor* operator->() const { return tensor_; }

  int rank() const { return tensor_->ndim; }
  int64_t size(int dim) const { return tensor_->shape[wrap(dim)]; }
  // 0 where no index is ever multiplied with it, so that it cannot spoil an alignment.
  int64_t stride(int dim) const { return size(dim) > 1 ? tensor_->strides[wrap(dim)] : 0; }

  template <class T>
  T* data() const {
    return tensor_ ? reinterpret_cast<T*>(static_cast<char*>(tensor_->data) + tensor_->byte_offset) : nullptr;
  }

 private:
  int wrap(int dim) const { return dim < 0 ? dim + rank() : dim; }
  const DLTensor* tensor_ = nullptr;
};

// At most one of the two is set.
struct RealOrTensor {
  std::optional<double> real;
  Tensor tensor;
};

// Reads a call's values into the fields of `Arguments`, and throws on a wrong type or count.
class Reader {
 public:
  Reader(const TVMFFIAny* values, int count) : values_(values), count_(count) {}
  int count() const { return count_; }

  void expect_count(int fewest, int most) const {
    if (count_ >= fewest && count_ <= most) return;
    const std::string range = std::to_string(fewest) + (fewest < most ? " to " + std::to_string(most) : "");
    throw Mismatch("the kernel takes " + range + " arguments, not " + std::to_string(count_));
  }

  Tensor tensor(int i, const char* name) const {
    if (is(i, kTVMFFIDLTensorPtr)) return Tensor(static_cast<const DLTensor*>(values_[i].v_ptr));
    if (is(i, kTVMFFITensor)) return Tensor(TVMFFITensorGetDLTensorPtr(values_[i].v_obj));
    refuse(name, "a tensor");
  }

  bool boolean(int i, const char* name) const {
    if (is(i, kTVMFFIBool)) return values_[i].v_int64 != 0;
    refuse(name, "a bool");
  }

  int64_t integer(int i, const char* name) const {
    if (is(i, kTVMFFIInt)) return values_[i].v_int64;
    refuse(name, "an int");
  }

  double real(int i, const char* name) const {
    if (is(i, kTVMFFIFloat)) return values_[i].v_float64;
    if (is(i, kTVMFFIInt)) return static_cast<double>(values_[i].v_int64);
    refuse(name, "a float");
  }

  Tensor optional_tensor(int i, const char* name) const { return is(i, kTVMFFINone) ? Tensor() : tensor(i, name); }

  std::optional<int64_t> optional_integer(int i, const char* name) const {
    return is(i, kTVMFFINone) ? std::nullopt : std::optional(integer(i, name));
  }

  std::optional<double> optional_real(int i, const char* name) const {
    return is(i, kTVMFFINone) ? std::nullopt : std::optional(real(i, name));
  }

  RealOrTensor real_or_tensor(int i, const char* name) const {
    if (is(i, kTVMFFIDLTensorPtr) || is(i, kTVMFFITensor)) return {std::nullopt, tensor(i, name)};
    return {optional_real(i, name), Tensor()};
  }

  // Python sees it as a TypeError.
  struct Mismatch : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

 private:
  bool is(int i, int type) const { return values_[i].type_index == type; }

  [[noreturn]] static void refuse(const char* name, const char* needed) {
    throw Mismatch(std::string("the kernel's argument ") + name + " must be " + needed);
  }

  const TVMFFIAny* values_;
  int count_;
};

}  // namespace opreg
