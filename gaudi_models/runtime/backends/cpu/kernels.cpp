// The kernels of a decode step on a CPU. `run` takes a list of calls, and all threads share each call in turn.
// Sums are in fp32, and each result is rounded once, as in torch.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include <omp.h>

namespace {

#if defined(__AVX512F__)
constexpr int LANES = 16, ROWS = 4;  // ROWS of the input share one read of the weights, as registers allow.
#elif defined(__AVX2__)
constexpr int LANES = 8, ROWS = 2;
#else
constexpr int LANES = 4, ROWS = 2;
#endif
constexpr int OUTPUTS = 4;   // They share one read of the input.
constexpr int SLAB = 16;     // outputs of a packed weight; see slabs.py
constexpr int AHEAD = 2048;  // Weights are asked for this many bytes before they are used.

using Size = int64_t;
using Floats = float __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Integers = int32_t __attribute__((vector_size(4 * LANES)));

template <class To> To load(const void* from) {
    struct __attribute__((packed, may_alias)) Unaligned {
        To value;
    };
    return static_cast<const Unaligned*>(from)->value;  // GCC would copy a vector in halves for memcpy.
}

// The line goes to the second cache, which can wait for more lines at once than the first.
inline void ask_for(const void* line) { __builtin_prefetch(line, 0, 2); }

struct Bf16 {
    uint16_t bits;

    Bf16() = default;
    Bf16(float value) {
        const auto word = load<uint32_t>(&value);
        bits = value != value ? 0x7FC0 : (word + 0x7FFF + (word >> 16 & 1)) >> 16;  // to the nearest even
    }
    operator float() const {
        const uint32_t word = uint32_t(bits) << 16;
        return load<float>(&word);
    }
};

// 2 * LANES neighbouring values, in whichever order is cheapest. Both sides of a product have the same one.
struct Pair {
    Floats first, second;

    Pair() = default;
    Pair(const float* from) : first(load<Floats>(from)), second(load<Floats>(from + LANES)) {}
    Pair(const Bf16* from) : first(Floats(load<Words>(from) << 16)), second(Floats(load<Words>(from) & 0xFFFF0000)) {}
};

float total(Floats lanes) {
    using Four = float __attribute__((vector_size(16)));
    Four sum = load<Four>(&lanes);
    for (int part = 1; part < LANES / 4; ++part) sum += load<Four>(reinterpret_cast<Four*>(&lanes) + part);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Right to a step or two of fp32. The compiler vectorises this, and not the library's.
inline float exponential(float x) {
    const float rounded = x * 1.44269504f + 0x1.8p23f, whole = rounded - 0x1.8p23f;
    const float r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    const uint32_t power = (load<uint32_t>(&rounded) + 127) << 23;
    const float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    const float value = (1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * tail)))) * load<float>(&power);
    return x < -87 ? 0 : x > 88 ? INFINITY : value;
}

// This thread's part of `count` tasks.
struct Share {
    Size start, stop;

    Share(Size count)
        : start(count * omp_get_thread_num() / omp_get_num_threads()),
          stop(count * (omp_get_thread_num() + 1) / omp_get_num_threads()) {}
};

float* scratch(Size count) {
    thread_local std::vector<float> values;
    values.resize(std::max<Size>(count, values.size()));
    return values.data();
}

// The products of R rows of `x` with C rows of `w`, each of `width` values, go to `keep(row, output, sum)`.
template <int R, int C, class T, class Keep> void products(const T* x, const T* w, Size width, Keep keep) {
    Floats sums[R][C] = {};
    const Size whole = width - width % (2 * LANES);
    for (Size i = 0; i < whole; i += 2 * LANES) {
        // The rows lie one after the other, so this asks for each line once, in the order of memory.
        const char* ahead = reinterpret_cast<const char*>(w + C * (width + i)) + AHEAD;
        for (unsigned line = 0; line < C * 2 * LANES * sizeof(T); line += 64) ask_for(ahead + line);
        Pair inputs[R];
        for (int r = 0; r < R; ++r) inputs[r] = x + r * width + i;
        for (int c = 0; c < C; ++c) {
            const Pair weights = w + c * width + i;
            for (int r = 0; r < R; ++r) {
                sums[r][c] += inputs[r].first * weights.first;
                sums[r][c] += inputs[r].second * weights.second;
            }
        }
    }
    for (int r = 0; r < R; ++r)
        for (int c = 0; c < C; ++c) {
            float sum = total(sums[r][c]);
            for (Size i = whole; i < width; ++i) sum += x[r * width + i] * w[c * width + i];
            keep(r, c, sum);
        }
}

template <class T> struct Linear {
    T* out;
    const T *x, *weight, *bias;
    Size rows, inputs, outputs;

    template <int R, int C> void tile(Size row, Size output) const {
        products<R, C>(x + row * inputs, weight + output * inputs, inputs, [&](int r, int c, float sum) {
            out[(row + r) * outputs + output + c] = bias ? sum + bias[output + c] : sum;
        });
    }
    template <int C> void for_all_rows(Size output) const {
        Size row = 0;
        for (; row + ROWS <= rows; row += ROWS) tile<ROWS, C>(row, output);
        for (; row < rows; ++row) tile<1, C>(row, output);
    }
    void operator()() const {
        auto [output, stop] = Share(outputs);
        for (; output + OUTPUTS <= stop; output += OUTPUTS) for_all_rows<OUTPUTS>(output);
        for (; output < stop; ++output) for_all_rows<1>(output);
    }
};

// A word holds one output's codes for 8 inputs. A code is only masked, so its input is divided by its place's value.
template <class T> struct SlabLinear {
    T* out;
    const T* x;
    const uint32_t *codes, *grids;
    Size rows, inputs, outputs, block;

    template <int R> void tile(Size row) const {
        constexpr int PARTS = SLAB / LANES;
        constexpr int CHAINS = std::max(1, 4 / (R * PARTS));  // of sums that do not wait for each other
        constexpr float PLACES[8] = {1, 0x1p-4, 0x1p-8, 0x1p-12, 0x1p-16, 0x1p-20, 0x1p-24, 1};
        const Size blocks = inputs / block;
        float *scaled = scratch(R * (inputs + blocks)), *block_sums = scaled + R * inputs;
        const T* from = x + row * inputs;
        for (Size b = 0; b < R * blocks; ++b) {
            float sums[8] = {};
            for (Size i = b * block; i < (b + 1) * block; i += 8)
#pragma omp simd
                for (int j = 0; j < 8; ++j) sums[j] += from[i + j], scaled[i + j] = from[i + j] * PLACES[j];
            block_sums[b] = ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
        }
        for (auto [slab, stop] = Share(outputs / SLAB); slab < stop; ++slab) {
            const uint32_t *word = codes + slab * SLAB * inputs / 8, *grid = grids + slab * SLAB * blocks;
            Floats totals[R][PARTS] = {};
            for (Size b = 0; b < blocks; ++b, grid += SLAB) {
                Floats sums[R][PARTS][CHAINS] = {};
                ask_for(grid + AHEAD / 8);
                for (Size i = b * block; i < (b + 1) * block; i += 8, word += SLAB) {
                    ask_for(word + AHEAD / 2);
#pragma GCC unroll 8
                    for (int j = 0; j < 8; ++j)
                        for (int p = 0; p < PARTS; ++p) {
                            const auto words = load<Words>(word + p * LANES);
                            const auto masked = Integers(j == 7 ? words >> 28 : words & (15u << 4 * j));
                            const auto values = __builtin_convertvector(masked, Floats);
                            for (int r = 0; r < R; ++r) sums[r][p][j % CHAINS] += values * scaled[r * inputs + i + j];
                        }
                }
#pragma GCC unroll 4
                for (int p = 0; p < PARTS; ++p) {
                    const auto words = load<Words>(grid + p * LANES);
                    const auto scales = Floats(words & ~255u);
                    const auto zeros = __builtin_convertvector(Integers(words & 255), Floats);
                    for (int r = 0; r < R; ++r) {
                        for (int chain = 1; chain < CHAINS; ++chain) sums[r][p][0] += sums[r][p][chain];
                        totals[r][p] += scales * (sums[r][p][0] - zeros * block_sums[r * blocks + b]);
                    }
                }
            }
            for (int r = 0; r < R; ++r) {
                float values[SLAB];
                std::memcpy(values, totals[r], sizeof values);
                std::copy_n(values, SLAB, out + (row + r) * outputs + slab * SLAB);
            }
        }
    }
    void operator()() const {
        Size row = 0;
        for (; row + 2 * ROWS <= rows; row += 2 * ROWS) tile<2 * ROWS>(row);
        for (; row + 2 <= rows; row += 2) tile<2>(row);
        if (row < rows) tile<1>(row);
    }
};

template <class T> struct RmsNorm {
    T* out;
    const T *x, *weight;
    Size rows, width;
    double eps, offset;

    void operator()() const {
        const float added = offset;
        for (auto [row, stop] = Share(rows); row < stop; ++row) {
            const T* from = x + row * width;
            float scale;
            products<1, 1>(from, from, width, [&](int, int, float sum) { scale = 1 / std::sqrt(sum / width + eps); });
#pragma omp simd
            for (Size i = 0; i < width; ++i) out[row * width + i] = from[i] * scale * (weight[i] + added);
        }
    }
};

// One token's heads, [batch, heads, width], which may be part of a larger tensor.
template <class T> struct Heads {
    T* start;
    Size batch_stride, head_stride;

    T* at(Size row, Size head) const { return start + row * batch_stride + head * head_stride; }
};

template <class T> struct Rotate {
    T* out;
    Heads<const T> x;
    const float *cos, *sin;  // [batch, width]
    Size batch, heads, width;

    void operator()() const {
        const Size half = width / 2;
        for (auto [task, stop] = Share(batch * heads); task < stop; ++task) {
            const T* from = x.at(task / heads, task % heads);
            const float *c = cos + task / heads * width, *s = sin + task / heads * width;
#pragma omp simd
            for (Size i = 0; i < half; ++i) {
                out[task * width + i] = from[i] * c[i] - from[half + i] * s[i];
                out[task * width + half + i] = from[half + i] * c[half + i] + from[i] * s[half + i];
            }
        }
    }
};

thread_local bool out_of_bounds;

template <class T> struct WriteSlot {
    Heads<T> cache;
    Heads<const T> states;
    const Size* slot;
    Size batch, heads, capacity, width;

    void operator()() const {
        if (*slot < 0 || *slot >= capacity) {
            out_of_bounds = true;
            return;
        }
        for (auto [task, stop] = Share(batch * heads); task < stop; ++task) {
            const Size row = task / heads, head = task % heads;
            std::copy_n(states.at(row, head), width, cache.at(row, head) + *slot * width);
        }
    }
};

template <class T> struct Attend {
    T* out;
    Heads<const T> q, k, v;  // The slots of `k` and `v` lie one after the other.
    const bool* mask;        // [batch, span]
    Size batch, heads, kv_heads, span, width;
    double scale;

    void operator()() const {
        float *weights = scratch(span + width), *sums = weights + span;
        for (auto [task, stop] = Share(batch * heads); task < stop; ++task) {
            const Size row = task / heads, head = task % heads, shared = head / (heads / kv_heads);
            const T *query = q.at(row, head), *keys = k.at(row, shared), *values = v.at(row, shared);
            const bool* seen = mask + row * span;
            Size first = 0, end = span;  // No slot outside these is read.
            while (first < end && !seen[first]) ++first;
            while (first < end && !seen[end - 1]) --end;
            float largest = -INFINITY, whole = 0;
            Size slot = first;
            auto keep = [&](int, int c, float product) {
                weights[slot + c] = seen[slot + c] ? product * float(scale) : -INFINITY;
                largest = std::max(largest, weights[slot + c]);
            };
            for (; slot + OUTPUTS <= end; slot += OUTPUTS) products<1, OUTPUTS>(query, keys + slot * width, width, keep);
            for (; slot < end; ++slot) products<1, 1>(query, keys + slot * width, width, keep);
#pragma omp simd reduction(+ : whole)
            for (Size i = first; i < end; ++i) whole += weights[i] = exponential(weights[i] - largest);
            std::fill_n(sums, width, 0.0f);
            for (slot = first; slot < end; ++slot) {
                const float weight = weights[slot];
                ask_for(values + slot * width + AHEAD);
#pragma omp simd
                for (Size i = 0; i < width; ++i) sums[i] += weight * values[slot * width + i];
            }
#pragma omp simd
            for (Size i = 0; i < width; ++i) out[task * width + i] = sums[i] / whole;
        }
    }
};

template <class T, float (*apply)(float, float)> struct Elementwise {
    T* out;
    const T *first, *second;
    Size count;

    void operator()() const {
        const Share share(count);
#pragma omp simd
        for (Size i = share.start; i < share.stop; ++i) out[i] = apply(first[i], second[i]);
    }
};

inline float sum(float a, float b) { return a + b; }
inline float product(float a, float b) { return a * b; }
inline float silu(float x, float) { return x / (1 + exponential(-x)); }

struct Call {
    void (*kernel)(const void*);
    uint64_t arguments[23];  // a kernel's fields, each of 8 bytes
};

}  // namespace

#define KERNEL(name, ...)                                                                                \
    extern "C" void name##_float32(const void* fields) { using T = float; load<__VA_ARGS__>(fields)(); } \
    extern "C" void name##_bfloat16(const void* fields) { using T = Bf16; load<__VA_ARGS__>(fields)(); }

KERNEL(linear, Linear<T>)
KERNEL(slab_linear, SlabLinear<T>)
KERNEL(rms_norm, RmsNorm<T>)
KERNEL(rotate, Rotate<T>)
KERNEL(write_slot, WriteSlot<T>)
KERNEL(attend, Attend<T>)
KERNEL(add, Elementwise<T, sum>)
KERNEL(mul, Elementwise<T, product>)
KERNEL(silu, Elementwise<T, silu>)

// Returns whether a call asked for a slot that its cache lacks.
extern "C" int run(const Call* calls, int count, int threads) {
    out_of_bounds = false;
#pragma omp parallel num_threads(threads)
    for (int index = 0; index < count; ++index) {
        calls[index].kernel(calls[index].arguments);
#pragma omp barrier
    }
    return out_of_bounds;
}
