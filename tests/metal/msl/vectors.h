// These are MSL's scalars and vectors. As in MSL, a vector converts only explicitly, and comparing gives bools.
#pragma once

#include <stdint.h>

using uchar = uint8_t;
using ushort = uint16_t;
using uint = uint32_t;
using ulong = uint64_t;

namespace metal {

struct half {
  half() = default;
  half(float from) : value(from) {}
  operator float() const { return value; }

  __fp16 value;
};

template <class T, int N>
struct Elements;

template <class T>
struct Elements<T, 2> {
  T x, y;
};

template <class T>
struct Elements<T, 3> {
  T x, y, z, padding;
};

template <class T>
struct Elements<T, 4> {
  T x, y, z, w;
};

// clang-format off
#define EACH(Result, expression)  \
  vec<Result, N> result;          \
  _Pragma("unroll") for (int i = 0; i < N; ++i) result[i] = expression; \
  return result

#define COMPARISON(sign) \
  friend vec<bool, N> operator sign(vec a, vec b) { EACH(bool, a[i] sign b[i]); }

#define ARITHMETIC(sign) \
  friend vec operator sign(vec a, vec b) { EACH(T, a[i] sign b[i]); }

#define SWIZZLE(name) \
  vec<T, sizeof #name - 1> get_##name() const { return picked<sizeof #name - 1>(#name); } \
  __declspec(property(get = get_##name)) vec<T, sizeof #name - 1> name;

template <class T, int N>
struct alignas(sizeof(Elements<T, N>)) vec : Elements<T, N> {
  vec() = default;
  vec(T value) {
    _Pragma("unroll") for (int i = 0; i < N; ++i)(*this)[i] = value;
  }
  template <class... Rest>
  vec(T first, T second, Rest... rest) : Elements<T, N>{first, second, T(rest)...} {
    static_assert(sizeof...(Rest) + 2 == N);
  }
  vec(vec<T, 2> low, vec<T, 2> high) : vec(low.x, low.y, high.x, high.y) {}
  vec(vec<T, 3> first, T last) : vec(first.x, first.y, first.z, last) {}
  template <class U>
  explicit vec(vec<U, N> other) {
    _Pragma("unroll") for (int i = 0; i < N; ++i)(*this)[i] = T(other[i]);
  }

  T& operator[](int i) { return (&this->x)[i]; }
  T operator[](int i) const { return (&this->x)[i]; }

  template <int Count>
  vec<T, Count> picked(const char* letters) const {
    vec<T, Count> result;
    _Pragma("unroll") for (int i = 0; i < Count; ++i) result[i] = (*this)[(letters[i] - 'w' + 3) % 4];
    return result;
  }
  SWIZZLE(xy) SWIZZLE(zw) SWIZZLE(yzw) SWIZZLE(yzwx) SWIZZLE(zwzw)

  vec operator-() const { EACH(T, -(*this)[i]); }
  vec operator~() const { EACH(T, ~(*this)[i]); }
  vec<bool, N> operator!() const { EACH(bool, !(*this)[i]); }
  ARITHMETIC(+) ARITHMETIC(-) ARITHMETIC(*) ARITHMETIC(/) ARITHMETIC(%)
  ARITHMETIC(&) ARITHMETIC(|) ARITHMETIC(^) ARITHMETIC(<<) ARITHMETIC(>>)
  COMPARISON(==) COMPARISON(!=) COMPARISON(<) COMPARISON(<=) COMPARISON(>) COMPARISON(>=) COMPARISON(&&) COMPARISON(||)
};

// A packed vector is aligned only as its elements are.
template <class T, int N>
struct packed_vec : Elements<T, N> {
  packed_vec() = default;
  packed_vec(vec<T, N> other) : Elements<T, N>(other) {}
  operator vec<T, N>() const { EACH(T, (&this->x)[i]); }
};

#define VECTORS(T)                       \
  using T##2 = vec<T, 2>;                \
  using T##3 = vec<T, 3>;                \
  using T##4 = vec<T, 4>;                \
  using packed_##T##2 = packed_vec<T, 2>; \
  using packed_##T##4 = packed_vec<T, 4>;

VECTORS(bool) VECTORS(ushort) VECTORS(int) VECTORS(uint) VECTORS(ulong) VECTORS(half) VECTORS(float)
// clang-format on

}  // namespace metal
