// The GPU's kernels. Each gives the bits of its twin on the CPU: one thread owns an output, and adds
// its terms in order. It includes nothing, so that NVRTC needs no headers, and it is plain enough for
// the tests to build it for the host. Every parameter has 64 bits.

typedef unsigned long long u64;
typedef unsigned int u32;

// As `code` in buckets.rs has them.
enum Type { F32, F64, I32, I64, F16, BF16 };
enum Op { SUM, MEAN, MIN, MAX, PRODUCT };

struct alignas(16) Four {
  float v[4];
};
struct One {
  float v[1];
};
struct Half {
  unsigned short bits;
};
struct Brain {
  unsigned short bits;
};

#define FOR_EACH(at, count)                                            \
  for (u64 at = (u64)blockIdx.x * blockDim.x + threadIdx.x; at < (count); \
       at += (u64)gridDim.x * blockDim.x)

template <class T> __device__ T widen(T value) { return value; }
template <class T> __device__ void narrow(T value, T* out) { *out = value; }

__device__ float widen(Brain value) { return __uint_as_float((u32)value.bits << 16); }

__device__ void narrow(float value, Brain* out) {
  u32 bits = __float_as_uint(value);
  out->bits = (value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#ifdef __CUDA_ARCH__
__device__ float widen(Half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

__device__ void narrow(float value, Half* out) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  out->bits = bits;
}
#else
float widen(Half value) { return __builtin_bit_cast(_Float16, value); }
void narrow(float value, Half* out) { *out = __builtin_bit_cast(Half, (_Float16)value); }
#endif

// One tensor's place in a bucket of f32. It starts at a multiple of 4.
struct Member {
  u64 address, type, start, count;
};

template <class T> __device__ void pack_member(Member member, float* bucket, float scale) {
  const T* values = (const T*)member.address;
  FOR_EACH(four, (member.count + 3) / 4) {
    Four out = {};
    // With a scale of 0, even NaN is left out.
    if (scale != 0 && member.type == F32 && member.address % 16 == 0 && 4 * four + 4 <= member.count) {
      out = ((const Four*)values)[four];
    } else if (scale != 0) {
      for (int k = 0; k < 4; k++) out.v[k] = 4 * four + k < member.count ? widen(values[4 * four + k]) : 0;
    }
    for (int k = 0; k < 4; k++) out.v[k] *= scale;
    ((Four*)(bucket + member.start))[four] = out;
  }
}

template <class T> __device__ void unpack_member(Member member, const float* bucket) {
  T* values = (T*)member.address;
  FOR_EACH(four, (member.count + 3) / 4) {
    Four in = ((const Four*)(bucket + member.start))[four];
    if (member.type == F32 && member.address % 16 == 0 && 4 * four + 4 <= member.count) {
      ((Four*)values)[four] = in;
    } else {
      for (int k = 0; k < 4; k++) {
        if (4 * four + k < member.count) narrow(in.v[k], values + 4 * four + k);
      }
    }
  }
}

// Converts, scales and packs the member that is this block's layer.
extern "C" __global__ void pack(const Member* members, float* bucket, u64 scale_bits) {
  Member member = members[blockIdx.y];
  float scale = __uint_as_float((u32)scale_bits);
  if (member.type == F32) pack_member<float>(member, bucket, scale);
  if (member.type == F16) pack_member<Half>(member, bucket, scale);
  if (member.type == BF16) pack_member<Brain>(member, bucket, scale);
}

extern "C" __global__ void unpack(const Member* members, const float* bucket) {
  Member member = members[blockIdx.y];
  if (member.type == F32) unpack_member<float>(member, bucket);
  if (member.type == F16) unpack_member<Half>(member, bucket);
  if (member.type == BF16) unpack_member<Brain>(member, bucket);
}

// Integers wrap, which C++ promises only for unsigned ones.
template <class T, class Wrapping>
__device__ void fold_as(const void* parts, u64 part_count, u64 count, u64 op, u64 ranks, void* out) {
  const T* values = (const T*)parts;
  FOR_EACH(at, count) {
    auto result = widen(values[at]);
    for (u64 part = 1; part < part_count; part++) {
      auto next = widen(values[part * count + at]);
      if (op == SUM || op == MEAN) result = (Wrapping)result + (Wrapping)next;
      if (op == PRODUCT) result = (Wrapping)result * (Wrapping)next;
      if ((op == MIN && next < result) || (op == MAX && next > result) || next != next) result = next;
    }
    if (op == MEAN) result /= (decltype(result))ranks;
    narrow(result, (T*)out + at);
  }
}

// Combines `part_count` arrays of `count` values, in their order. A mean divides by `ranks`.
extern "C" __global__ void fold(const void* parts, u64 part_count, u64 count, u64 type, u64 op,
                                u64 ranks, void* out) {
  if (type == F32) fold_as<float, float>(parts, part_count, count, op, ranks, out);
  if (type == F64) fold_as<double, double>(parts, part_count, count, op, ranks, out);
  if (type == I32) fold_as<int, u32>(parts, part_count, count, op, ranks, out);
  if (type == I64) fold_as<long long, u64>(parts, part_count, count, op, ranks, out);
  if (type == F16) fold_as<Half, float>(parts, part_count, count, op, ranks, out);
  if (type == BF16) fold_as<Brain, float>(parts, part_count, count, op, ranks, out);
}

// Dividing 64 bits is slow on a GPU, and seldom needed.
__device__ u64 row_of(u64 at, u64 lanes) { return at >> 32 ? at / lanes : (u32)at / (u32)lanes; }

// One table's part of a launch, as `Task` in tasks.rs has it. Strides count floats.
struct Task {
  const float* source;
  u64 source_stride, width;
  // The values that one thread moves, which is 1 or 4.
  u64 step;
  const u32 *offsets, *index;
  const float* factors;
  u64 is_mean, rows;
  float* out;
  u64 out_stride;
};

template <class V> __device__ void sum_as(const Task& task) {
  const int step = sizeof(V) / sizeof(float);
  const V* source = (const V*)task.source;
  u64 lanes = task.width / step, stride = task.source_stride / step;
  FOR_EACH(at, task.rows * lanes) {
    u64 row = row_of(at, lanes), lane = at - row * lanes;
    V* out = (V*)(task.out + row * task.out_stride) + lane;
    if (!task.offsets) {
      *out = source[(task.index ? task.index[row] : row) * stride + lane];
      continue;
    }
    u32 first = task.offsets[row], end = task.offsets[row + 1];
    V sum = {};
#pragma unroll 4
    for (u32 term = first; term < end; term++) {
      V value = source[task.index[term] * stride + lane];
      float factor = task.factors ? task.factors[term] : 1.0f;
      for (int k = 0; k < step; k++) sum.v[k] += factor * value.v[k];
    }
    for (int k = 0; k < step && task.is_mean && end - first > 1; k++) sum.v[k] /= (float)(end - first);
    *out = sum;
  }
}

// Does the task that is this block's layer. Row `i` of `out` is the sum of the terms from
// `offsets[i]` to `offsets[i + 1]`, each a row of `source` times its factor, if there are any. With
// no offsets it is a copy of row `index[i]`, or with no index either, of row `i`.
extern "C" __global__ void sum_rows(const Task* tasks) {
  Task task = tasks[blockIdx.y];
  if (task.step == 4) sum_as<Four>(task);
  if (task.step == 1) sum_as<One>(task);
}
