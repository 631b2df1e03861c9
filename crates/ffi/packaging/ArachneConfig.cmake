# Defines Arachne::shared and Arachne::static.
if(TARGET Arachne::shared)
  return()
endif()
get_filename_component(_arachne_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(Arachne::shared SHARED IMPORTED)
set_target_properties(Arachne::shared PROPERTIES
  IMPORTED_LOCATION "${_arachne_prefix}/lib/libarachne_ffi.so.0"
  IMPORTED_SONAME libarachne_ffi.so.0
  INTERFACE_INCLUDE_DIRECTORIES "${_arachne_prefix}/include")

add_library(Arachne::static STATIC IMPORTED)
set_target_properties(Arachne::static PROPERTIES
  IMPORTED_LOCATION "${_arachne_prefix}/lib/libarachne_ffi.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_arachne_prefix}/include"
  INTERFACE_LINK_LIBRARIES "pthread;dl;m")

unset(_arachne_prefix)
