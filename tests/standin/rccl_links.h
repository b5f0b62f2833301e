// The connections between the ranks of a stand-in communicator: Unix sockets without a file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace standin {

class Socket {
 public:
  explicit Socket(int descriptor = -1) : descriptor_(descriptor) {}
  Socket(Socket&& other) noexcept : descriptor_(other.descriptor_) { other.descriptor_ = -1; }
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();
  operator int() const { return descriptor_; }

 private:
  int descriptor_;
};

// Everything here throws std::runtime_error, at the latest after STANDIN_DEADLINE seconds (60).
class Links {
 public:
  struct Transfer {
    Links* links;
    bool sends;
    int peer;
    void* data;
    size_t bytes;
    uint64_t purpose;  // both ends must name the same one
  };

  // Returns once every rank has come with the same `name`.
  Links(const std::string& name, int ranks, int rank);

  // The transfers progress together. As in RCCL, a send does not end before its receive begins.
  static void run(const std::vector<Transfer>& transfers);

  const int ranks, rank;

 private:
  void transfer(const Transfer& transfer) const;

  std::vector<Socket> outgoing_, incoming_;
};

}  // namespace standin
