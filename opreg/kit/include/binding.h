// How Python calls a native kernel. Only tvm-ffi's C interface is used: its C++ one triples a build.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <exception>
#include <mutex>
#include <vector>

namespace opreg {

// A tensor argument, or None.
class Tensor {
 public:
  explicit Tensor(const DLTensor* tensor = nullptr) : tensor_(tensor) {}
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
  const DLTensor* tensor_;
};

// A call's arguments. Those left off the end read as None.
class Arguments {
 public:
  Arguments(const TVMFFIAny* values, int count) : values_(values), count_(count) {}
  int count() const { return count_; }

  Tensor tensor(int i) const {
    if (type(i) == kTVMFFIDLTensorPtr) return Tensor(static_cast<const DLTensor*>(values_[i].v_ptr));
    if (type(i) == kTVMFFITensor) return Tensor(TVMFFITensorGetDLTensorPtr(values_[i].v_obj));
    return Tensor();
  }

  int64_t integer(int i, int64_t otherwise = 0) const {
    return type(i) == kTVMFFIInt || type(i) == kTVMFFIBool ? values_[i].v_int64 : otherwise;
  }

  double real(int i, double otherwise = 0) const {
    return type(i) == kTVMFFIFloat ? values_[i].v_float64 : type(i) == kTVMFFIInt ? integer(i) : otherwise;
  }

 private:
  int type(int i) const { return i < count_ ? values_[i].type_index : kTVMFFINone; }
  const TVMFFIAny* values_;
  int count_;
};

// Defined by each module: checks nothing, since the core has checked a call of this kind.
static void run(const Arguments& arguments);

// The metadata of a first call's tensors. Comparing it here costs a tenth of what it costs in Python.
class Kind {
 public:
  bool admits(const Arguments& arguments) {
    std::call_once(first_, [&] { describe(arguments, [&](int64_t fact) { facts_.push_back(fact); }); });
    size_t seen = 0;
    bool same = true;
    describe(arguments, [&](int64_t fact) { same = same && seen < facts_.size() && facts_[seen++] == fact; });
    return same && seen == facts_.size();
  }

 private:
  template <class Note>
  static void describe(const Arguments& arguments, Note note) {
    for (int i = 0; i < arguments.count(); ++i) {
      const Tensor tensor = arguments.tensor(i);
      note(tensor ? tensor.rank() : -1);
      if (!tensor) continue;
      note(tensor->dtype.code << 8 | tensor->dtype.bits);
      note(int64_t{tensor->device.device_type} << 32 | tensor->device.device_id);
      for (int dim = 0; dim < tensor.rank(); ++dim) note(tensor.size(dim)), note(tensor.stride(dim));
    }
  }

  std::once_flag first_;
  std::vector<int64_t> facts_;
};

static int call(void* kind, const TVMFFIAny* values, int32_t count, TVMFFIAny* result) try {
  const Arguments arguments(values, count);
  result->type_index = kTVMFFIBool;
  result->v_int64 = !kind || static_cast<Kind*>(kind)->admits(arguments);
  if (result->v_int64) run(arguments);
  return 0;
} catch (const std::exception& error) {
  TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());
  return -1;
}

}  // namespace opreg

// `module.bind(rechecks)` returns the kernel. If it rechecks, it returns False for a call unlike its first.
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_bind(void*, const TVMFFIAny* rechecks, int32_t, TVMFFIAny* result) {
  result->type_index = kTVMFFIFunction;
  const auto destroy = [](void* kind) { delete static_cast<opreg::Kind*>(kind); };
  return TVMFFIFunctionCreate(rechecks->v_int64 ? new opreg::Kind : nullptr, opreg::call, destroy, &result->v_ptr);
}
