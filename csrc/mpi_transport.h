// A Transport over whichever MPI library the process has loaded, so that one build serves them all.
#pragma once

#include <cstdint>
#include <memory>

#include "transport.h"

namespace tierline {

struct MpiLibrary {
  uintptr_t isend, irecv, test;  // the addresses of MPI_Isend, MPI_Irecv and MPI_Test
  uintptr_t communicator, byte_type;
  int handle_bytes;  // handles are ints in MPICH and pointers in Open MPI
};

std::unique_ptr<Transport> make_mpi_transport(const MpiLibrary& library);

}  // namespace tierline
