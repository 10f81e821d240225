# Checks the exit status that main.cpp gives each mix of outcomes.
# Usage: cmake -Dprogram=OUTCOMES_TEST -Dskipped=STATUS -P verdicts.cmake
function(expect filter expected)
  execute_process(COMMAND ${program} --gtest_filter=${filter} RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
  if(NOT status STREQUAL expected)
    message(SEND_ERROR "${filter} gives the status ${status}, not ${expected}")
  endif()
endfunction()

expect(*.Passes 0)
expect(*.Passes:*.Skips 0)
expect(*.Skips ${skipped})
expect(*.Skips:*.Fails 1)
expect(*.Misspelt 1)
