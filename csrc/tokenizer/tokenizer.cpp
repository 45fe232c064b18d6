#include "tokenizer/tokenizer.h"

#include <algorithm>
#include <stdexcept>

#include "tokenizer/tasks.h"

namespace gpt2rt::bpe {
namespace {

// Room for an id a byte, the most there can be, costs nothing where it stays untouched. Past 64 MiB it grows as needed.
IdBuffer buffer_for(size_t bytes) {
  IdBuffer ids;
  ids.prepare(std::min<size_t>(bytes, 1 << 24) + 2 * ShortCache::kMaxIds);
  return ids;
}

// Returns the number of ids appended.
size_t append(Encoder& encoder, const Segment& segment, IdBuffer& ids) {
  const size_t before = ids.size();
  encoder.encode(segment.text, ids);
  if (segment.then != kNoToken) ids.push_back(segment.then);
  return ids.size() - before;
}

}  // namespace

Tokenizer::Tokenizer(Vocabulary vocabulary, AddedTokens added, Isa isa)
    : vocabulary_(std::move(vocabulary)), added_(std::move(added)), isa_(isa) {}

Tokenizer::~Tokenizer() {
  for (auto& slot : idle_) delete slot.load();
}

Tokenizer::Loan Tokenizer::borrow_encoder() const {
  for (auto& slot : idle_) {
    if (Encoder* encoder = slot.exchange(nullptr)) return {encoder, {this}};
  }
  return {new Encoder(vocabulary_, isa_), {this}};
}

void Tokenizer::GiveBack::operator()(Encoder* encoder) const {
  for (auto& slot : owner->idle_) {
    if (Encoder* none = nullptr; slot.compare_exchange_strong(none, encoder)) return;
  }
  delete encoder;
}

IdBuffer Tokenizer::encode(std::span<const std::string_view> documents, const EncodeOptions& options,
                           std::span<int64_t> lengths) const {
  if (options.treatments.size() != added_.size() || lengths.size() != documents.size()) {
    throw std::invalid_argument("there must be one treatment for each added token, and one length for each document");
  }
  std::fill(lengths.begin(), lengths.end(), 0);
  size_t bytes = 0;
  for (const std::string_view document : documents) bytes += document.size();
  return options.threads > 1 && bytes >= 2 * kTaskBytes ? encode_on_threads(documents, bytes, options, lengths)
                                                        : encode_here(documents, bytes, options, lengths);
}

IdBuffer Tokenizer::encode_here(std::span<const std::string_view> documents, size_t bytes, const EncodeOptions& options,
                                std::span<int64_t> lengths) const {
  const Loan encoder = borrow_encoder();
  IdBuffer ids = buffer_for(bytes);
  const AddedTokens::Plan plan = added_.plan(options.treatments);
  std::vector<Segment> segments;
  for (size_t document = 0; document < documents.size(); ++document) {
    segments.clear();
    added_.cut(documents[document], plan, segments);
    segments.back().then = options.end;
    for (const Segment& segment : segments) lengths[document] += append(*encoder, segment, ids);
  }
  return ids;
}

// Each thread appends to a buffer of its own. When all sizes are known, they copy their tasks' ids into place.
IdBuffer Tokenizer::encode_on_threads(std::span<const std::string_view> documents, size_t bytes,
                                      const EncodeOptions& options, std::span<int64_t> lengths) const {
  struct alignas(64) Worker {
    Loan encoder;
    IdBuffer ids;
  };
  struct Placement {
    size_t thread, from, count, to;
  };
  const Tasks tasks(documents, added_, options.treatments, options.end);
  std::vector<Worker> workers;
  while (workers.size() < std::min({options.threads, tasks.size(), kMaxThreads})) {
    workers.push_back({borrow_encoder(), buffer_for(bytes)});
  }
  std::vector<Placement> placements(tasks.size());
  std::vector<size_t> part_lengths(tasks.parts().size());

  parallel_for(tasks.size(), workers.size(), [&](size_t thread, size_t task) {
    auto& [encoder, ids] = workers[thread];
    const size_t from = ids.size();
    for (const Tasks::Part& part : tasks[task])
      part_lengths[&part - tasks.parts().data()] = append(*encoder, part, ids);
    placements[task] = {thread, from, ids.size() - from, 0};
  });

  for (size_t part = 0; part < part_lengths.size(); ++part) lengths[tasks.parts()[part].document] += part_lengths[part];
  size_t total = 0;
  for (Placement& placement : placements) placement.to = std::exchange(total, total + placement.count);

  IdBuffer all;
  TokenId* out = all.prepare(total);
  parallel_for(tasks.size(), workers.size(), [&](size_t, size_t task) {
    const auto [thread, from, count, to] = placements[task];
    std::copy_n(workers[thread].ids.begin() + from, count, out + to);
  });
  all.commit(out + total);
  return all;
}

}  // namespace gpt2rt::bpe
