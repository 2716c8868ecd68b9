# Fails if an instruction set's objects define a function that is not named after the set. The linker
# keeps one copy of such a function, and would run that copy on machines without those instructions.
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECTS} OUTPUT_VARIABLE listing
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]+" functions "${listing}")
if(NOT functions)
  message(FATAL_ERROR "nm found no functions in ${OBJECTS}")
endif()
# A function of the set's own vector type belongs to it too; these are those types' mangled names.
set(vector_avx2 Dv8_)
set(vector_avx512 Dv16_)
list(FILTER functions EXCLUDE REGEX "${SET}|${vector_${SET}}|__clang_call_terminate")
if(functions)
  message(FATAL_ERROR "${SET} shares these functions with other sets: ${functions}")
endif()
