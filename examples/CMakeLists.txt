add_subdirectory(mage_abi)

# The program in the manual is built from the manual, so that it cannot go stale.
set(manual ${PROJECT_SOURCE_DIR}/docs/c-api.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${manual})
file(READ ${manual} text)
string(REGEX MATCH "```c\n([^`]*)```" program "${text}")
file(CONFIGURE OUTPUT c_api_example.c CONTENT "@CMAKE_MATCH_1@" @ONLY)

add_executable(c_api_example ${CMAKE_CURRENT_BINARY_DIR}/c_api_example.c)
set_target_properties(c_api_example PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF)
target_compile_options(c_api_example PRIVATE -Wall -Wextra -Wpedantic)
target_link_libraries(c_api_example PRIVATE fourge)
add_test(NAME c_api_example COMMAND c_api_example)
set_tests_properties(c_api_example PROPERTIES PASS_REGULAR_EXPRESSION "^y\\[0\\]\\[0\\] = 4096\n$")
