#include "rccl_links.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <future>
#include <map>
#include <stdexcept>
#include <thread>
#include <tuple>

namespace standin {
namespace {

long deadline_seconds() {
  const char* text = std::getenv("STANDIN_DEADLINE");
  return text ? std::stol(text) : 60;
}

[[noreturn]] void give_up() {
  throw std::runtime_error(errno == EAGAIN ? "deadlock: no peer answered before the deadline"
                                           : "a peer has gone");
}

void set_deadline(int descriptor) {
  const timeval limit{deadline_seconds(), 0};
  setsockopt(descriptor, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  setsockopt(descriptor, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
}

Socket own(int descriptor) {
  if (descriptor < 0) give_up();
  set_deadline(descriptor);
  return Socket(descriptor);
}

Socket new_socket() { return own(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)); }

// Calls bind or connect on the address of `rank`.
template <class Attach>
bool attach(const Attach& call, int socket, const std::string& name, int rank) {
  sockaddr_un address{AF_UNIX};
  (name + "-" + std::to_string(rank)).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return call(socket, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
}

template <class Move>
void move_all(const Move& call, int socket, void* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    errno = 0;
    const ssize_t moved = call(socket, static_cast<char*>(data) + done, bytes - done, MSG_NOSIGNAL);
    if (moved > 0)
      done += moved;
    else if (errno != EINTR)
      give_up();
  }
}

}  // namespace

Socket& Socket::operator=(Socket&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

Links::Links(const std::string& name, int ranks, int rank)
    : ranks(ranks), rank(rank), incoming_(ranks) {
  const Socket listener = new_socket();
  if (!attach(bind, listener, name, rank) || listen(listener, ranks) != 0)
    throw std::runtime_error("two processes claim one rank");
  const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(deadline_seconds());
  for (int peer = 0; peer < ranks; ++peer) {
    outgoing_.push_back(new_socket());
    while (!attach(connect, outgoing_[peer], name, peer)) {
      if (std::chrono::steady_clock::now() > limit) throw std::runtime_error("a rank never came");
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
    move_all(send, outgoing_[peer], &rank, sizeof rank);
  }
  for (int i = 0; i < ranks; ++i) {
    Socket accepted = own(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
    int peer = 0;
    move_all(recv, accepted, &peer, sizeof peer);
    incoming_.at(peer) = std::move(accepted);
  }
}

void Links::transfer(const Transfer& transfer) const {
  const int socket = (transfer.sends ? outgoing_ : incoming_)[transfer.peer];
  // Again, so that a test can shorten it once its ranks have met.
  set_deadline(socket);
  uint64_t wanted[2] = {transfer.bytes, transfer.purpose};
  if (!transfer.sends) {
    move_all(send, socket, wanted, sizeof wanted);
    return move_all(recv, socket, transfer.data, transfer.bytes);
  }
  move_all(recv, socket, wanted, sizeof wanted);
  if (wanted[0] != transfer.bytes || wanted[1] != transfer.purpose)
    throw std::runtime_error("the ranks disagree on a call or on its size");
  move_all(send, socket, transfer.data, transfer.bytes);
}

void Links::run(const std::vector<Transfer>& transfers) {
  std::map<std::tuple<Links*, bool, int>, std::vector<Transfer>> by_socket;
  for (const Transfer& one : transfers) by_socket[{one.links, one.sends, one.peer}].push_back(one);
  std::vector<std::future<void>> running;
  for (const auto& entry : by_socket) {
    running.push_back(std::async(std::launch::async, [&entry] {
      for (const Transfer& one : entry.second) one.links->transfer(one);
    }));
  }
  for (auto& result : running) result.get();
}

}  // namespace standin
