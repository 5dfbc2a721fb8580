cmake_minimum_required(VERSION 3.25)
project(jax_halfops LANGUAGES CXX)
add_subdirectory(csrc)
