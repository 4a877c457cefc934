// Attention over packed segments in fp32, with an online softmax. cpu_attention.py builds and calls it.
//
// A row is one query head of one token, and a tile is kRows rows that share a key head. Scores are held as
// [keys, rows], so that a vector spans rows and the softmax needs no sum across lanes.

#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

namespace {

using Vec = at::vec::Vectorized<float>;
using Index = int64_t;

constexpr Index kLanes = Vec::size(), kPanel = 2 * kLanes;
constexpr Index kRows = 2 * kPanel, kKeys = 96;

struct Problem {
  Index key_heads, group, size, key_tokens;
  Index padded_size;  // the head size, rounded up to whole panels
  Index causal, window;
  float scale, soft_cap;     // a cap of 0 means none
  const float *query;        // [tokens, key heads, group, size]
  const float *key, *value;  // [key heads, key tokens, size]
  float *output;             // as the query
  float *log_total;          // [tokens, key heads, group]: the log of each row's summed exponentials
  const float *grad_output;
  float *grad_query;
  float *grad_key, *grad_value;  // [copies, key heads, key tokens, padded size], zeroed
};

// Of a segment's tiles under one key head, those whose number is `copy` modulo `copies`.
struct Task {
  Index start, length, key_start, key_length, key_head, copy, copies;
};

struct Strided {
  const float *data;
  Index row_stride, column_stride;
};

// c[height, width] += a[height, depth] b[depth, width], where the rows of b and c are `stride` apart.
// Six rows by two vectors of sums, with their operands, fill the sixteen registers of AVX2.
template <int Height = 6>
void add_product(Strided a, const float *b, float *c, Index stride, Index height, Index depth, Index width) {
  for (; height >= Height; height -= Height, a.data += Height * a.row_stride, c += Height * stride)
    for (Index j = 0; j < width; j += kPanel) {
      Vec sums[2 * Height];
#pragma GCC unroll 12
      for (int n = 0; n < 2 * Height; n++) sums[n] = Vec::loadu(c + n / 2 * stride + j + n % 2 * kLanes);
#pragma GCC unroll 4
      for (Index k = 0; k < depth; k++) {
        const Vec halves[] = {Vec::loadu(b + k * stride + j), Vec::loadu(b + k * stride + j + kLanes)};
#pragma GCC unroll 12
        for (int n = 0; n < 2 * Height; n++)
          sums[n] = at::vec::fmadd(Vec(a.data[n / 2 * a.row_stride + k * a.column_stride]), halves[n % 2], sums[n]);
      }
#pragma GCC unroll 12
      for (int n = 0; n < 2 * Height; n++) sums[n].store(c + n / 2 * stride + j + n % 2 * kLanes);
    }
  if constexpr (Height > 1) add_product<Height - 1>(a, b, c, stride, height, depth, width);
}

void transpose(const float *source, Index height, Index width, float *target) {
  for (Index i = 0; i < height; i += kLanes)
    for (Index j = 0; j < width; j += kLanes)
      at::vec::transpose_mxn<float, kLanes, kLanes>(source + i * width + j, width, target + j * height + i, height);
}

// e^x for x <= 0. A weight too small to matter becomes zero, as subnormal numbers are slow, and NaN stays NaN.
inline Vec weight_of(Vec x) {
  const Vec least(-60.f);
  return Vec::blendv(x & x.isnan(), at::vec::clamp_min(x, least).exp_u20(), x > least);
}

// Squashes scores to within the cap. A masked one stays minus infinity.
inline Vec capped(Vec scores, float cap) {
  return Vec::blendv((scores / Vec(cap)).tanh() * Vec(cap), scores, scores == Vec(-INFINITY));
}

// Aligned, so that no vector lies across two cache lines.
class Buffer {
  std::vector<Vec> vectors_;

 public:
  explicit Buffer(Index floats) : vectors_(floats / kLanes, Vec(0.f)) {}
  operator float *() { return reinterpret_cast<float *>(vectors_.data()); }
  void fill(float value) { std::fill(vectors_.begin(), vectors_.end(), Vec(value)); }
};

// A tile's part of a tensor shaped as the query, laid out both ways.
struct Block {
  Buffer by_row, by_channel;
  explicit Block(const Problem &p) : by_row(kRows * p.padded_size), by_channel(p.padded_size * kRows) {}
};

struct Tile {
  const Problem &p;
  Index rows, width;         // the real rows, and those rounded up to whole panels
  Index key_begin, key_end;  // in the segment: what any of the rows sees
  Index place[kRows];        // of each row among the [tokens, key heads, group]
  int32_t position[kRows];   // among the keys, of which causal queries are the last

  Tile(const Problem &problem, const Task &task, Index first_row) : p(problem) {
    rows = std::min(kRows, task.length * p.group - first_row);
    width = (rows + kPanel - 1) / kPanel * kPanel;
    for (Index r = 0; r < kRows; r++) {
      const Index row = first_row + std::min(r, rows - 1);  // spare rows repeat the last, and are never written back
      position[r] = task.key_length - task.length + row / p.group;
      place[r] = ((task.start + row / p.group) * p.key_heads + task.key_head) * p.group + row % p.group;
    }
    key_begin = p.window ? std::max<Index>(position[0] - p.window + 1, 0) : 0;
    key_end = p.causal ? position[rows - 1] + 1 : task.key_length;
  }

  void copy_row(const float *source, float scale, float *target) const {
#pragma omp simd
    for (Index d = 0; d < p.size; d++) target[d] = source[d] * scale;
  }

  void read(const float *tensor, float scale, Block &block) const {
    for (Index r = 0; r < width; r++) copy_row(tensor + place[r] * p.size, scale, block.by_row + r * p.padded_size);
    transpose(block.by_row, kRows, p.padded_size, block.by_channel);
  }

  template <typename RowScale>
  void write(Block &block, RowScale scale, float *tensor) const {
    transpose(block.by_channel, p.padded_size, kRows, block.by_row);
    for (Index r = 0; r < rows; r++) copy_row(block.by_row + r * p.padded_size, scale(r), tensor + place[r] * p.size);
  }

  // Sets [count, rows] scores to zero, or to minus infinity where a row may not see key `first` + k.
  void mask(Index first, Index count, float *scores) const {
    std::fill_n(scores, count * kRows, 0.f);
    const int32_t window = p.window ? p.window : std::numeric_limits<int32_t>::max();
    for (int32_t key = first; p.causal && key < first + count; key++, scores += kRows)
      if (key > position[0] || position[rows - 1] - key >= window)
#pragma omp simd
        for (Index r = 0; r < kRows; r++)
          scores[r] = (position[r] < key) | (position[r] - key >= window) ? -INFINITY : 0.f;
  }
};

void forward(const Problem &p, const Task &task) {
  const Index origin = task.key_head * p.key_tokens + task.key_start;
  Block query(p), output(p);
  Buffer scores(kKeys * kRows), peaks(kRows), totals(kRows);
  for (Index row = task.copy * kRows; row < task.length * p.group; row += task.copies * kRows) {
    const Tile tile(p, task, row);
    tile.read(p.query, p.scale, query);
    output.by_channel.fill(0);
    totals.fill(0);
    peaks.fill(std::numeric_limits<float>::lowest());
    for (Index first = tile.key_begin; first < tile.key_end; first += kKeys) {
      const Index count = std::min(kKeys, tile.key_end - first), offset = (origin + first) * p.size;
      tile.mask(first, count, scores);
      add_product({p.key + offset, p.size, 1}, query.by_channel, scores, kRows, count, p.size, tile.width);
      for (Index r = 0; r < tile.width; r += kLanes) {
        const Vec old_peak = Vec::loadu(peaks + r);
        Vec peak = old_peak, total(0.f);
        if (p.soft_cap)
          for (float *s = scores + r; s < scores + count * kRows; s += kRows) capped(Vec::loadu(s), p.soft_cap).store(s);
        for (Index k = 0; k < count; k++) peak = at::vec::clamp_min(Vec::loadu(scores + k * kRows + r), peak);
        for (Index k = 0; k < count; k++) {
          const Vec weight = weight_of(Vec::loadu(scores + k * kRows + r) - peak);
          weight.store(scores + k * kRows + r);
          total += weight;
        }
        const Vec decay = weight_of(old_peak - peak);
        peak.store(peaks + r);
        at::vec::fmadd(Vec::loadu(totals + r), decay, total).store(totals + r);
        float *sums = output.by_channel + r;
        for (Index d = 0; d < p.size; d++) (Vec::loadu(sums + d * kRows) * decay).store(sums + d * kRows);
      }
      add_product({p.value + offset, 1, p.size}, scores, output.by_channel, kRows, p.size, count, tile.width);
    }
    tile.write(output, [&](Index r) { return task.key_length ? 1 / totals[r] : 0.f; }, p.output);
    for (Index r = 0; r < tile.rows; r++) p.log_total[tile.place[r]] = peaks[r] + std::log(totals[r]);
  }
}

float dot(const float *a, const float *b, Index size) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (Index d = 0; d < size; d++) sum += a[d] * b[d];
  return sum;
}

void backward(const Problem &p, const Task &task) {
  const Index origin = task.key_head * p.key_tokens + task.key_start, padded = p.padded_size;
  const Index grad_origin = task.copy * p.key_heads * p.key_tokens + origin;
  Block query(p), grad_output(p), grad_query(p);
  Buffer weights(kKeys * kRows), grad_scores(kKeys * kRows), log_totals(kRows), mean_grads(kRows);
  for (Index row = task.copy * kRows; row < task.length * p.group; row += task.copies * kRows) {
    const Tile tile(p, task, row);
    tile.read(p.query, p.scale, query);
    tile.read(p.grad_output, 1, grad_output);
    grad_query.by_channel.fill(0);
    for (Index r = 0; r < tile.width; r++) {
      log_totals[r] = p.log_total[tile.place[r]];
      mean_grads[r] = dot(p.output + tile.place[r] * p.size, grad_output.by_row + r * padded, p.size);
    }
    for (Index first = tile.key_begin; first < tile.key_end; first += kKeys) {
      const Index count = std::min(kKeys, tile.key_end - first), offset = (origin + first) * p.size;
      tile.mask(first, count, weights);
      add_product({p.key + offset, p.size, 1}, query.by_channel, weights, kRows, count, p.size, tile.width);
      std::fill_n(&grad_scores[0], count * kRows, 0.f);
      add_product({p.value + offset, p.size, 1}, grad_output.by_channel, grad_scores, kRows, count, p.size, tile.width);
      for (Index k = 0; k < count; k++)
        for (Index r = 0, n = k * kRows; r < tile.width; r += kLanes, n += kLanes) {
          const Vec score = p.soft_cap ? capped(Vec::loadu(weights + n), p.soft_cap) : Vec::loadu(weights + n);
          const Vec weight = weight_of(score - Vec::loadu(log_totals + r));
          Vec grad_score = weight * (Vec::loadu(grad_scores + n) - Vec::loadu(mean_grads + r));
          if (p.soft_cap) {
            const Vec squashed = at::vec::clamp_min(score / Vec(p.soft_cap), Vec(-1.f));  // finite where masked
            grad_score *= Vec(1.f) - squashed * squashed;
          }
          weight.store(weights + n);
          grad_score.store(grad_scores + n);
        }
      const Index block = (grad_origin + first) * padded;
      add_product({weights, kRows, 1}, grad_output.by_row, p.grad_value + block, padded, count, tile.rows, padded);
      add_product({grad_scores, kRows, 1}, query.by_row, p.grad_key + block, padded, count, tile.rows, padded);
      add_product({p.key + offset, 1, p.size}, grad_scores, grad_query.by_channel, kRows, p.size, count, tile.width);
    }
    tile.write(grad_query, [&](Index) { return p.scale; }, p.grad_query);
  }
}

}  // namespace

extern "C" int panel_width() { return kPanel; }

// No two tasks write to one place, so the result does not depend on which thread takes which.
extern "C" void attend(const Problem *problem, const Task *tasks, Index count, int threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (Index n = 0; n < count; n++) (problem->grad_output ? backward : forward)(*problem, tasks[n]);
}
