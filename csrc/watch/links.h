// The supervisors that this process reports to. Each message has a connection of its own, so the
// job holds no file of ours that it could close, leak to a child or reuse the number of.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

namespace graphtrace::links {

struct Link {
  std::string address;  // in the abstract namespace of Unix sockets
  std::string token;
  uid_t owner;
};

void add(Link link);
void remove(const std::string& address);
std::vector<Link> all();

// A socket that has been sent `message`, or -1. Forgets a supervisor that has gone.
int open(const Link& link, const std::string& message);

// Mirrored by graphtrace.model.messages.Wish.
enum Wish : uint8_t { kCapture = 1, kDump = 2, kSampleReads = 4, kLines = 8 };

struct Reply {
  uint8_t wishes = 0;
  std::string news;  // for watch()
};
std::optional<Reply> exchange(const Link& link, const std::string& message);

}  // namespace graphtrace::links
