// The Go peer of the stall benchmarks. Each mode does what its Rust counterpart in stalls.rs does.
package main

import (
	"encoding/binary"
	"fmt"
	"io"
	"math/rand"
	"net"
	"os"
	"runtime"
	"sort"
	"strconv"
	"sync"
	"syscall"
	"time"
	"unsafe"
)

func main() {
	switch os.Args[1] {
	case "serve":
		serve()
	case "blocking":
		blocking(time.Duration(argument(2)))
	case "long":
		long(argument(2), time.Duration(argument(3)), int(argument(4)))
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

// Each request is a number of microseconds to compute for, and is echoed.
func serve() {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	fmt.Println(listener.Addr())
	for {
		go func(connection net.Conn) {
			request := make([]byte, 4)
			for {
				if _, err := io.ReadFull(connection, request); err != nil {
					return
				}
				computeFor(time.Duration(binary.LittleEndian.Uint32(request)) * time.Microsecond)
				must(connection.Write(request))
			}
		}(must(listener.Accept()))
	}
}

func sleepInKernel(length time.Duration) {
	left := syscall.NsecToTimespec(length.Nanoseconds())
	for syscall.Nanosleep(&left, &left) != nil {
	}
}

func blocking(length time.Duration) {
	const sleepers = 12
	ended, began := make(chan time.Duration, sleepers), time.Now()
	for i := 0; i < sleepers; i++ {
		go func() {
			sleepInKernel(length)
			ended <- time.Since(began)
		}()
	}
	delays, sent := make(chan time.Duration, 10000), 0
	for ; time.Since(began) < length; sent++ {
		due := time.Now()
		go func() { delays <- time.Since(due) }()
		time.Sleep(time.Millisecond)
	}
	fmt.Println(percentile(receive(ended, sleepers), 100), percentile(receive(delays, sent), 90),
		cpuTime(syscall.RUSAGE_SELF))
}

func receive(from chan time.Duration, count int) (all []time.Duration) {
	for len(all) < count {
		all = append(all, <-from)
	}
	return all
}

// The process starts on the server's CPU. The generator moves to its own, and keeps one of two Ps.
func long(perSecond float64, length time.Duration, generatorsCPU int) {
	const thisThread = 1
	runtime.GOMAXPROCS(2)
	startThreads()
	runtime.LockOSThread()
	var mask [16]uint64
	mask[generatorsCPU/64] = 1 << (generatorsCPU % 64)
	syscall.RawSyscall(syscall.SYS_SCHED_SETAFFINITY, 0, unsafe.Sizeof(mask), uintptr(unsafe.Pointer(&mask)))

	room := int(2*perSecond*length.Seconds()) + 1000
	latencies, isLong := make([]time.Duration, room), make([]bool, room)
	var requests sync.WaitGroup
	random, sent := rand.New(rand.NewSource(1)), 0
	cpuBefore, began := cpuTime(syscall.RUSAGE_SELF)-cpuTime(thisThread), time.Now()
	for due := time.Duration(0); due < length && sent < room; sent++ {
		for time.Since(began) < due {
		}
		isLong[sent] = random.Float64() < 0.01
		requests.Add(1)
		go func(at int, due time.Duration) {
			if isLong[at] {
				computeFor(time.Millisecond)
			} else {
				computeFor(time.Microsecond)
			}
			latencies[at] = time.Since(began) - due
			requests.Done()
		}(sent, due)
		due += time.Duration(random.ExpFloat64() / perSecond * 1e9)
	}
	requests.Wait()
	took := time.Since(began)
	used := cpuTime(syscall.RUSAGE_SELF) - cpuTime(thisThread) - cpuBefore
	byKind := map[bool][]time.Duration{}
	for at, latency := range latencies[:sent] {
		byKind[isLong[at]] = append(byKind[isLong[at]], latency)
	}
	fmt.Println(percentile(byKind[false], 99), percentile(byKind[true], 50), percentile(byKind[true], 99),
		float64(sent)/took.Seconds(), float64(used)/float64(took))
}

// startThreads leaves the runtime with idle threads, so that none starts on the generator's CPU.
func startThreads() {
	var threads sync.WaitGroup
	for i := 0; i < 4; i++ {
		threads.Add(1)
		go func() {
			sleepInKernel(5 * time.Millisecond)
			threads.Done()
		}()
	}
	threads.Wait()
}
