# Builds one server against an installed Arachne: cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.16)
project(arachne_example C)
find_package(Arachne 0.1 REQUIRED)

add_executable(thread_per_connection thread_per_connection.c)
target_link_libraries(thread_per_connection Arachne::shared)

add_executable(thread_per_connection_static thread_per_connection.c)
target_link_libraries(thread_per_connection_static Arachne::static)
