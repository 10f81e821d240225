// Every test program uses this main. Its exit status alone tells CTest whether it passed, failed or was skipped.
#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>

int main(int argc, char** argv) {
#ifndef _WIN32
  setenv("ANYATTN_PIPELINE_CACHE", "0", 0);  // Tests leave nothing in the home folder.
#endif
  testing::InitGoogleTest(&argc, argv);
  const int status = RUN_ALL_TESTS();
  const testing::UnitTest& tests = *testing::UnitTest::GetInstance();
  const bool has_only_listed = tests.start_timestamp() == 0;
  if (status != 0 || has_only_listed || tests.successful_test_count() > 0) return status;
  if (tests.test_to_run_count() > 0) return ANYATTN_SKIPPED_STATUS;
  std::cerr << "The filter matches no test\n";
  return 1;
}
