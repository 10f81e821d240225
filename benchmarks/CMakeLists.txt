add_executable(planned_call planned_call.cpp)
target_link_libraries(planned_call PRIVATE anyattn::anyattn)
