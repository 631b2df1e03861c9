/* The path by which programs written for the original Arachne include its C interface. */
#include "../arachne.h"
