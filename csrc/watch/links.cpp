#include "watch/links.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstddef>
#include <mutex>

#include "capture/copy.h"

namespace graphtrace::links {
namespace {

auto& known = *new std::vector<Link>;
std::mutex lock;

void set_timeout(int socket, int option, timeval limit) {
  setsockopt(socket, SOL_SOCKET, option, &limit, sizeof limit);
}

// Not 0, 1 or 2, where a job that has closed them might write to it.
int new_socket() {
  const int first = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (first < 0 || first > 2) return first;
  const int moved = fcntl(first, F_DUPFD_CLOEXEC, 3);
  close(first);
  return moved;
}

bool connect_to(int socket, const Link& link) {
  sockaddr_un address{AF_UNIX, {}};
  const size_t length = link.address.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  set_timeout(socket, SO_SNDTIMEO, {0, 5000});  // a stopped supervisor must not stall the job
  if (connect(socket, reinterpret_cast<sockaddr*>(&address), size)) {
    if (errno == ECONNREFUSED) remove(link.address);
    return false;
  }
  // Anyone may take over the address of a supervisor that has died.
  ucred peer{};
  socklen_t peer_size = sizeof peer;
  return !getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &peer_size) && peer.uid == link.owner;
}

bool receive(int socket, void* out, size_t size) {
  return !size || recv(socket, out, size, MSG_WAITALL) == static_cast<ssize_t>(size);
}

}  // namespace

void add(Link link) {
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { lock.unlock(); });
  const std::lock_guard locked(lock);
  known.push_back(std::move(link));
}

void remove(const std::string& address) {
  const std::lock_guard locked(lock);
  std::erase_if(known, [&](const Link& link) { return link.address == address; });
}

std::vector<Link> all() {
  const std::lock_guard locked(lock);
  return known;
}

int open(const Link& link, const std::string& message) {
  const int socket = new_socket();
  if (socket < 0) return -1;
  if (connect_to(socket, link)) {
    set_timeout(socket, SO_SNDTIMEO, {30, 0});
    if (send_all(socket, link.token + message)) return socket;
  }
  close(socket);
  return -1;
}

std::optional<Reply> exchange(const Link& link, const std::string& message) {
  const int socket = open(link, message);
  if (socket < 0) return std::nullopt;
  set_timeout(socket, SO_RCVTIMEO, {5, 0});
  Reply reply;
  uint32_t size = 0;
  bool whole = receive(socket, &reply.wishes, 1) && receive(socket, &size, sizeof size);
  reply.news.resize(whole ? size : 0);
  whole = whole && receive(socket, reply.news.data(), size);
  close(socket);
  return whole ? std::optional(std::move(reply)) : std::nullopt;
}

}  // namespace graphtrace::links
