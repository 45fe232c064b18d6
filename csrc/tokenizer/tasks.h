// Documents as a list of segments, grouped into tasks of similar size that threads can do in any order.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "tokenizer/added_tokens.h"
#include "tokenizer/parallel.h"
#include "tokenizer/splitter.h"

namespace gpt2rt::bpe {

class Tasks {
 public:
  struct Part : Segment {
    size_t document;
  };

  // `end` follows each document, unless it is `kNoToken`. Throws RefusedToken.
  Tasks(std::span<const std::string_view> documents, const AddedTokens& added, std::span<const Treatment> treatments,
        TokenId end = kNoToken) {
    const AddedTokens::Plan plan = added.plan(treatments);
    std::vector<Segment> segments;
    for (size_t document = 0; document < documents.size(); ++document) {
      segments.clear();
      added.cut(documents[document], plan, segments);
      segments.back().then = end;
      for (const Segment& segment : segments) add(segment, document);
    }
    if (starts_.back() < parts_.size()) starts_.push_back(parts_.size());
  }

  size_t size() const { return starts_.size() - 1; }
  std::span<const Part> parts() const { return parts_; }
  std::span<const Part> operator[](size_t task) const {
    return parts().subspan(starts_[task], starts_[task + 1] - starts_[task]);
  }

 private:
  void add(Segment segment, size_t document) {
    for (size_t cut; (cut = next_safe_cut(segment.text, kTaskBytes)) < segment.text.size();) {
      append({{segment.text.substr(0, cut)}, document});
      segment.text.remove_prefix(cut);
    }
    append({segment, document});
  }

  void append(Part part) {
    parts_.push_back(part);
    open_bytes_ += part.text.size();
    if (open_bytes_ >= kTaskBytes) {
      starts_.push_back(parts_.size());
      open_bytes_ = 0;
    }
  }

  std::vector<Part> parts_;
  std::vector<size_t> starts_ = {0};  // each task's first part, then the end
  size_t open_bytes_ = 0;             // in the task that is being filled
};

}  // namespace gpt2rt::bpe
