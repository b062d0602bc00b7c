// The types that kernels compute in and that tensors hold. Plain C++: the planner and the kernels share it.
#pragma once

#include <type_traits>

struct __half;
struct __nv_bfloat16;

namespace mamba3 {

// Of a call. Only the torch path serves float64.
enum class DType { kBFloat16, kFloat16, kFloat32, kFloat64 };

// Of a tensor that a kernel reads or writes.
enum class Element : int { kFloat32, kBFloat16, kFloat16, kInt32, kInt64, kBool };

constexpr Element element_of(DType dtype) {
  return dtype == DType::kFloat32    ? Element::kFloat32
         : dtype == DType::kBFloat16 ? Element::kBFloat16
                                     : Element::kFloat16;
}

// Only for the three floating types that kernels take.
constexpr int bytes_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }
constexpr int bytes_of(Element element) { return element == Element::kFloat32 ? 4 : 2; }

template <DType kDType>
using TypeOf = std::conditional_t<kDType == DType::kFloat32, float,
                                  std::conditional_t<kDType == DType::kBFloat16, __nv_bfloat16, __half>>;

// Calls a lambda that has the dtype as its template parameter.
template <class Visit>
auto with_type(DType dtype, Visit visit) {
  return dtype == DType::kFloat32    ? visit.template operator()<DType::kFloat32>()
         : dtype == DType::kBFloat16 ? visit.template operator()<DType::kBFloat16>()
                                     : visit.template operator()<DType::kFloat16>();
}

}  // namespace mamba3
