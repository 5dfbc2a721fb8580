// Keeps track of the kernels that have run, so that the tests can tell which ones they miss.
#pragma once

namespace halfops::host {

void RecordLaunch(const void* kernel);

}  // namespace halfops::host
