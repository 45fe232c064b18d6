#include "cpu/sampler.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <functional>
#include <numbers>

namespace gpt2rt::cpu {
namespace {

// Gumbel noise as a hash of (seed, position, token).
class Noise {
 public:
  Noise(std::uint64_t seed, std::uint64_t position) {
    std::uint64_t z = seed + (position + 1) * 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    key_ = z ^ z >> 31;
  }

  std::uint32_t bits(std::uint32_t token) const { return mix(mix(token ^ key_) ^ key_ >> 32); }
  static double value(std::uint32_t bits) { return -std::log(-std::log(((bits >> 9) + 0.5) * 0x1p-23)); }

  // No less than `value`, and far cheaper: -log(u) >= 1 - u, which the leading ones bound from below.
  static double bound(std::uint32_t bits) { return (std::countl_one(bits & ~0x1ffu) + 1) * std::numbers::ln2; }

 private:
  static std::uint32_t mix(std::uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
  }

  std::uint64_t key_;
};

// One pass with a heap of the k largest so far, which most scores do not enter.
float kth_largest(std::span<const float> scores, Index k, float* heap) {
  std::fill_n(heap, k, -INFINITY);
  for (const float score : scores) {
    if (score > heap[0]) {
      std::pop_heap(heap, heap + k, std::greater{});
      heap[k - 1] = score;
      std::push_heap(heap, heap + k, std::greater{});
    }
  }
  return heap[0];
}

// The token with the largest noisy score, among those that score at least `floor`.
Index draw(std::span<const float> scores, Peak peak, float floor, double sharpness, const Noise& noise) {
  Index winner = peak.index;
  double best = Noise::value(noise.bits(winner));
  for (Index token = 0; token < std::ssize(scores); ++token) {
    if (scores[token] < floor) continue;
    const double score = (double{scores[token]} - peak.value) * sharpness;
    const std::uint32_t bits = noise.bits(token);
    if (!(score + Noise::bound(bits) >= best)) continue;
    const double noisy = score + Noise::value(bits);
    if (noisy > best || (noisy == best && token < winner)) best = noisy, winner = token;
  }
  return winner;
}

}  // namespace

Distribution::Distribution(const Kernels& kernels, std::span<const float> logits)
    : kernels_(kernels),
      logits_(logits),
      peak_(kernels.peak(logits.data(), std::ssize(logits))),
      log_mass_(std::log(kernels.mass(logits.data(), std::ssize(logits), peak_.value, 1, -INFINITY))) {}

Token Distribution::choose(const Sampling& sampling, std::span<const Token> history, float* scratch) const {
  const Index size = std::ssize(logits_);
  std::span<const float> scores = logits_;
  Peak peak = peak_;
  if (const double penalty = sampling.repetition_penalty; penalty != 1) {
    std::ranges::copy(logits_, scratch);
    for (const Token token : history) {
      const double logit = logits_[token];
      scratch[token] = std::clamp<double>(logit < 0 ? logit * penalty : logit / penalty, -FLT_MAX, FLT_MAX);
    }
    scores = std::span(scratch, size);
    peak = kernels_.peak(scratch, size);
  }
  if (sampling.temperature == 0) return static_cast<Token>(peak.index);

  const double sharpness = std::clamp<double>(1 / sampling.temperature, FLT_MIN, FLT_MAX);
  const auto mass_from = [&](float floor) { return kernels_.mass(scores.data(), size, peak.value, sharpness, floor); };
  const Noise noise(sampling.seed, history.size());
  float floor =
      0 < sampling.top_k && sampling.top_k < size ? kth_largest(scores, sampling.top_k, scratch + size) : -INFINITY;
  Index token = draw(scores, peak, floor, sharpness, noise);

  // A winner inside the nucleus is also the nucleus's winner. One outside it rules out all that score no higher, which
  // on average is half of the mass that was left outside.
  if (sampling.top_p < 1) {
    const double nucleus = sampling.top_p * mass_from(floor);
    while (scores[token] < peak.value && mass_from(floor = std::nextafter(scores[token], INFINITY)) >= nucleus) {
      token = draw(scores, peak, floor, sharpness, noise);
    }
  }
  return static_cast<Token>(token);
}

}  // namespace gpt2rt::cpu
