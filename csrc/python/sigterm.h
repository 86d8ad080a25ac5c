// Makes SIGTERM end the process even while native code is stuck.
#pragma once

#include <signal.h>
#include <unistd.h>

// Python runs its handler only when native code returns, and no Python thread can help while that code holds
// the interpreter's lock. So the handler that is set now gets `seconds`, and then the signal kills.
inline void enforce_sigterm(unsigned seconds) {
  static struct sigaction pythons;
  static unsigned grace;
  grace = seconds;
  sigaction(SIGTERM, nullptr, &pythons);
  struct sigaction ours = pythons;
  ours.sa_handler = [](int number) {
    signal(SIGALRM, [](int) { signal(SIGTERM, SIG_DFL), kill(getpid(), SIGTERM); });
    // A repeated signal must not put the end off.
    if (const unsigned left = alarm(grace)) alarm(left);
    pythons.sa_handler(number);
  };
  sigaction(SIGTERM, &ours, nullptr);
}
