/* The path by which programs written for the original Arachne include its C interface. They expect
 * these standard headers to come with it. */
#include <inttypes.h>
#include <stdbool.h>

#include "../arachne.h"
