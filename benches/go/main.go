// The Go peer of the benchmarks. Each mode does what its Rust counterpart does, and prints numbers.
package main

import (
	"fmt"
	"os"
	"sort"
	"strconv"
	"syscall"
	"time"
)

func main() {
	switch mode := os.Args[1]; mode {
	case "serve":
		serve()
	case "blocking":
		blocking(time.Duration(argument(2)))
	case "long":
		long(argument(2), time.Duration(argument(3)), int(argument(4)), time.Duration(argument(5)), argument(6))
	case "spawn rate":
		spawnRate(time.Duration(argument(2)))
	case "steps":
		for at := 3; at < len(os.Args); at++ {
			offer(argument(at), time.Duration(argument(2)))
		}
	case "echo", "http", "net/http":
		serveSockets(mode)
	default:
		for _, sample := range primitives[mode](int(argument(2))) {
			fmt.Println(sample)
		}
	}
}

func argument(at int) float64 {
	return must(strconv.ParseFloat(os.Args[at], 64))
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// computeFor does not count the time for which it is off its CPU.
func computeFor(left time.Duration) {
	start, last := time.Now(), time.Duration(0)
	for left > 0 {
		now := time.Since(start)
		if step := now - last; step < 2*time.Microsecond {
			left -= step
		}
		last = now
	}
}

func percentile(samples []time.Duration, percent int) int64 {
	if len(samples) == 0 {
		return 0
	}
	sort.Slice(samples, func(a, b int) bool { return samples[a] < samples[b] })
	return samples[(len(samples)-1)*percent/100].Nanoseconds()
}

func cpuTime(who int) int64 {
	var usage syscall.Rusage
	must(0, syscall.Getrusage(who, &usage))
	return usage.Utime.Nano() + usage.Stime.Nano()
}
