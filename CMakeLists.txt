cmake_minimum_required(VERSION 3.28)
project(jax_halfops LANGUAGES CXX)
add_subdirectory(csrc)
