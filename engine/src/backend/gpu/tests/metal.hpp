// As much of Metal as our kernels use, in C++. It knows nothing of address spaces.

#include <cassert>
#include <cstdlib>
#include <cstring>
#include <type_traits>

#include <fcntl.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#define EACH(N) _Pragma("GCC unroll 4") for (int i = 0; i < N; i++)

struct half {
    unsigned short bits;
    half() = default;
    explicit half(float);
    operator float() const {
        int exponent = bits >> 10 & 31, fraction = bits & 1023;
        float size = (exponent ? (1024 + fraction) * float(1 << (exponent - 1)) : fraction) * 0x1p-24f;
        return bits >> 15 ? -size : size;
    }
};

template <class To, class From> To as_type(From from) { return __builtin_bit_cast(To, from); }

namespace metal {
using ::uint;
template <class T> concept scalar = std::is_arithmetic_v<T>;

template <class T, int N> struct lanes;
template <class T> struct lanes<T, 2> { union { T lane[2]; struct { T x, y; }; }; };
template <class T> struct lanes<T, 3> { union { T lane[4]; struct { T x, y, z; }; }; };
template <class T> struct lanes<T, 4> { union { T lane[4]; struct { T x, y, z, w; }; }; };

template <class T, int N> struct vec : lanes<T, N> {
    vec() = default;
    vec(T all) { EACH(N) (*this)[i] = all; }
    vec(T a, T b) requires(N == 2) : lanes<T, N>{a, b} {}
    vec(T a, T b, T c) requires(N == 3) : lanes<T, N>{a, b, c} {}
    vec(T a, T b, T c, T d) requires(N == 4) : lanes<T, N>{a, b, c, d} {}
    vec(vec<T, 2> a, T c) : vec(a.x, a.y, c) {}
    vec(vec<T, 2> a, T c, T d) : vec(a.x, a.y, c, d) {}
    vec(vec<T, 2> a, vec<T, 2> b) : vec(a.x, a.y, b.x, b.y) {}
    template <class U> explicit vec(vec<U, N> other) { EACH(N) (*this)[i] = T(other[i]); }
    T& operator[](int i) { return this->lane[i]; }
    T operator[](int i) const { return this->lane[i]; }
    template <int M> const vec<T, M - 1> swizzle(const char (&names)[M]) const {
        vec<T, M - 1> picked;
        EACH(M - 1) picked[i] = (*this)[names[i] == 'w' ? 3 : names[i] - 'x'];
        return picked;
    }
#define OPERATOR(R, op) friend auto operator op(vec a, vec b) { vec<R, N> r; EACH(N) r[i] = a[i] op b[i]; return r; }
    OPERATOR(T, +) OPERATOR(T, -) OPERATOR(T, *) OPERATOR(T, /) OPERATOR(T, %)
    OPERATOR(T, &) OPERATOR(T, |) OPERATOR(T, ^)
    OPERATOR(bool, <) OPERATOR(bool, <=) OPERATOR(bool, ==) OPERATOR(bool, !=) OPERATOR(bool, >=) OPERATOR(bool, >)
    vec operator<<(vec<uint, N> by) const { vec r; EACH(N) r[i] = (*this)[i] << by[i]; return r; }
    vec operator>>(vec<uint, N> by) const { vec r; EACH(N) r[i] = (*this)[i] >> by[i]; return r; }
};
#define VECTORS(T) using T##2 = vec<T, 2>; using T##3 = vec<T, 3>; using T##4 = vec<T, 4>;
VECTORS(float) VECTORS(half) VECTORS(uint) VECTORS(int) VECTORS(bool)

template <int N> struct matrix {
    float4 columns[N];
    matrix() = default;
    matrix(float4 a, float4 b) requires(N == 2) : columns{a, b} {}
    matrix(float4 a, float4 b, float4 c, float4 d) requires(N == 4) : columns{a, b, c, d} {}
    float4& operator[](int i) { return columns[i]; }
    float4 operator[](int i) const { return columns[i]; }
    matrix operator*(float by) const { matrix r; EACH(N) r[i] = columns[i] * by; return r; }
};
using float2x4 = matrix<2>;
using float4x4 = matrix<4>;
float4x4 transpose(float4x4 m) { float4x4 r; EACH(4) r[i] = {m[0][i], m[1][i], m[2][i], m[3][i]}; return r; }

float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
template <scalar T> T min(T a, T b) { return a < b ? a : b; }
template <scalar T> T max(T a, T b) { return a < b ? b : a; }
template <scalar T> T select(T no, T yes, bool condition) { return condition ? yes : no; }
#define VEC template <class T, int N> vec<T, N>
VEC fma(vec<T, N> a, vec<T, N> b, vec<T, N> c) { EACH(N) a[i] = fma(a[i], b[i], c[i]); return a; }
VEC min(vec<T, N> a, vec<T, N> b) { EACH(N) a[i] = min(a[i], b[i]); return a; }
VEC max(vec<T, N> a, vec<T, N> b) { EACH(N) a[i] = max(a[i], b[i]); return a; }
VEC select(vec<T, N> no, decltype(no) yes, vec<bool, N> is) { EACH(N) if (is[i]) no[i] = yes[i]; return no; }
template <class T> T clamp(T x, T least, T most) { return min(max(x, least), most); }

// Only in kernels that are compiled and not run.
float abs(float), exp(float), log(float), rsqrt(float), dot(float4, float4);
float2 rsqrt(float2);
float4 operator*(float4, float4x4), operator*(float4x4, float4);
enum memory_order { memory_order_relaxed };
struct atomic_uint {};
uint atomic_load_explicit(const atomic_uint*, memory_order);
uint atomic_fetch_add_explicit(atomic_uint*, uint, memory_order);
void atomic_store_explicit(atomic_uint*, uint, memory_order);
template <class T> struct fragment {};
using simdgroup_half8x8 = fragment<half>;
using simdgroup_float8x8 = fragment<float>;
template <class T> void simdgroup_load(fragment<T>&, const T*, ulong stride, int origin, bool transposed);
template <class T> void simdgroup_store(fragment<T>, T*, ulong stride, int origin = 0, bool transposed = false);
void simdgroup_multiply_accumulate(fragment<float>&, fragment<half>, fragment<half>, fragment<float>);

enum class mem_flags { mem_device, mem_threadgroup };
void threadgroup_barrier(mem_flags);
} // namespace metal
using metal::float2, metal::half2;

// A kernel's attributes become its default arguments.
metal::uint3 threadgroup_position_in_grid, threadgroups_per_grid, thread_position_in_grid;
uint thread_index_in_threadgroup, shared_bytes;
void* slots[31];
char shared_memory[32 << 10];
struct buffer {
    int slot;
    template <class T> operator T&() { return *static_cast<T*>(slots[slot]); }
};
struct shared {
    template <class T> operator T&() {
        assert((shared_bytes += sizeof(T)) <= sizeof shared_memory);
        return *reinterpret_cast<T*>(shared_memory + shared_bytes - sizeof(T));
    }
};

// A workgroup's threads take turns, each as far as the next barrier.
struct Kernel { uint threads; void (*run)(); } running;
extern Kernel kernels[];
ucontext_t fibers[1025];
char stacks[1024][64 << 10];
uint turn;

void metal::threadgroup_barrier(mem_flags) {
    uint mine = turn;
    swapcontext(&fibers[mine], &fibers[(mine + 1) % running.threads]);
    turn = mine;
}

void start(uint index) {
    thread_index_in_threadgroup = turn = index;
    shared_bytes = 0;
    running.run();
}

// The arguments are a kernel's number, the workgroups on each axis, and a file for each slot.
int main(int count, char** arguments) {
    running = kernels[atoi(arguments[1])];
    EACH(3) threadgroups_per_grid[i] = atoi(arguments[2 + i]);
    for (int i = 5; i < count; i++) {
        int file = open(arguments[i], O_RDWR);
        slots[i - 5] = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    }
    auto size = threadgroups_per_grid;
    for (uint group = 0; group < size.x * size.y * size.z; group++) {
        threadgroup_position_in_grid = {group % size.x, group / size.x % size.y, group / size.x / size.y};
        // NaN, as we ask wgpu not to clear it.
        memset(shared_memory, 0xff, sizeof shared_memory);
        for (uint i = 0; i < running.threads; i++) {
            getcontext(&fibers[i]);
            fibers[i].uc_stack = {.ss_sp = stacks[i], .ss_size = sizeof stacks[i]};
            fibers[i].uc_link = &fibers[i + 1];
            makecontext(&fibers[i], reinterpret_cast<void (*)()>(start), 1, i);
        }
        swapcontext(&fibers[running.threads], &fibers[0]);
    }
}

#define constant const
#define device
#define thread
#define threadgroup
