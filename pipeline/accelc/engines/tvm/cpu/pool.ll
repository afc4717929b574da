; The thread pool that runs a program's phases. It is LLVM IR because TIR has no atomic operations on the CPU.
;
; The leader deals each phase's tasks out evenly, so that a thread tends to get the rows that are in its cache. A thread
; that runs out takes from the others: the work gets done even if a helper is asleep, or has a slower core. A helper
; watches only its own share, so a phase with few tasks disturbs only as many threads.

%Phase = type { ptr, i64, ptr }                   ; function, tasks, its tensors' addresses
%Program = type { i64, ptr, i64, [0 x %Phase] }   ; phases, the threads' workspaces, bytes in each
%Line = type { i64, [7 x i64] }                   ; a word with a cache line to itself
%Head = type { ptr, i64, i64, [5 x i64] }         ; running program, a spare word, closed or not
%Pool = type { %Head, %Line, [0 x %Line] }        ; then unfinished tasks, and each thread's share

declare i32 @sched_yield()
declare i32 @usleep(i32)
declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.umax.i64(i64, i64)

; A share is one word, phase:16 end:24 next:24, so that a single addition claims a task and says what it is.
define internal i1 @holds_task(i64 %share) {
  %next = trunc i64 %share to i24
  %shifted = lshr i64 %share, 24
  %end = trunc i64 %shifted to i24
  %holds = icmp ult i24 %next, %end
  ret i1 %holds
}

; Runs tasks from this thread's share, and then from the others', until all are taken.
define internal void @work(ptr %pool, i64 %threads, i64 %me) {
entry:
  br label %look
look:
  %step = phi i64 [ 0, %entry ], [ %step, %run ], [ %further, %move_on ]
  %done = phi i64 [ 0, %entry ], [ %one_more, %run ], [ %done, %move_on ]
  %ahead = add i64 %me, %step
  %owner = urem i64 %ahead, %threads
  %share = getelementptr %Pool, ptr %pool, i64 0, i32 2, i64 %owner
  %seen = load atomic i64, ptr %share monotonic, align 8
  %promising = call i1 @holds_task(i64 %seen)
  br i1 %promising, label %claim, label %move_on
claim:
  %claimed = atomicrmw add ptr %share, i64 1 acquire
  %mine = call i1 @holds_task(i64 %claimed)
  br i1 %mine, label %run, label %move_on
move_on:
  %further = add i64 %step, 1
  %more = icmp ult i64 %further, %threads
  br i1 %more, label %look, label %report
report:
  %unfinished = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %before = atomicrmw sub ptr %unfinished, i64 %done release
  ret void
run:
  %program = load atomic ptr, ptr %pool monotonic, align 8
  %header = load { i64, ptr, i64 }, ptr %program
  %workspaces = extractvalue { i64, ptr, i64 } %header, 1
  %bytes = extractvalue { i64, ptr, i64 } %header, 2
  %skipped = mul i64 %me, %bytes
  %workspace = getelementptr i8, ptr %workspaces, i64 %skipped
  %number = lshr i64 %claimed, 48
  %entry_of_phase = getelementptr %Program, ptr %program, i64 0, i32 3, i64 %number
  %phase = load %Phase, ptr %entry_of_phase
  %function = extractvalue %Phase %phase, 0
  %tensors = extractvalue %Phase %phase, 2
  %task = and i64 %claimed, 16777215
  call void %function(ptr %tensors, i64 %task, ptr %workspace)
  %one_more = add i64 %done, 1
  br label %look
}

; Counts the looks in a row that were in vain. Now and then it offers the core to others, since on a crowded machine
; the thread that everyone waits for may be waiting for it. After a long wait it sleeps for a moment instead: only to a
; core that is idle does the system move a thread that another program has displaced.
define internal i64 @rest(i64 %idle) {
entry:
  PAUSE
  %longer = add i64 %idle, 1
  %beat = and i64 %longer, 1023
  %due = icmp eq i64 %beat, 0
  br i1 %due, label %offer, label %rested
offer:
  %long = icmp uge i64 %longer, 8192
  br i1 %long, label %sleep, label %yield
sleep:
  call i32 @usleep(i32 1)
  br label %rested
yield:
  call i32 @sched_yield()
  br label %rested
rested:
  ret i64 %longer
}

; Runs a program to its end, as thread 0.
define void @lead(ptr %pool, i64 %threads, ptr %program) {
entry:
  %unfinished = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %phases = load i64, ptr %program
  store atomic ptr %program, ptr %pool monotonic, align 8
  br label %next_phase
next_phase:
  %number = phi i64 [ 0, %entry ], [ %following, %check ]
  %remaining = icmp ult i64 %number, %phases
  br i1 %remaining, label %open, label %done
open:
  %following = add i64 %number, 1
  %tasks_address = getelementptr %Program, ptr %program, i64 0, i32 3, i64 %number, i32 1
  %tasks = load i64, ptr %tasks_address
  %label = shl i64 %number, 48
  %fewer = call i64 @llvm.umin.i64(i64 %tasks, i64 %threads)
  %engaged = call i64 @llvm.umax.i64(i64 %fewer, i64 1)
  store atomic i64 %tasks, ptr %unfinished monotonic, align 8
  br label %deal
deal:                                             ; the last thread first, so that none finds only another's share
  %left = phi i64 [ %engaged, %open ], [ %owner, %deal ]
  %end = phi i64 [ %tasks, %open ], [ %begin, %deal ]
  %owner = sub i64 %left, 1
  %even = udiv i64 %end, %left
  %begin = sub i64 %end, %even
  %end_field = shl i64 %end, 24
  %range = or i64 %end_field, %begin
  %word = or i64 %label, %range
  %share = getelementptr %Pool, ptr %pool, i64 0, i32 2, i64 %owner
  store atomic i64 %word, ptr %share release, align 8
  %dealt = icmp eq i64 %owner, 0
  br i1 %dealt, label %work, label %deal
work:
  call void @work(ptr %pool, i64 %engaged, i64 0)
  br label %check
check:
  %idle = phi i64 [ 0, %work ], [ %still_idle, %wait ]
  %open_tasks = load atomic i64, ptr %unfinished acquire, align 8
  %finished = icmp eq i64 %open_tasks, 0
  br i1 %finished, label %next_phase, label %wait
wait:
  %still_idle = call i64 @rest(i64 %idle)
  br label %check
done:
  store atomic ptr null, ptr %pool monotonic, align 8
  ret void
}

; Takes tasks until it has looked `patience` times and found no program running, or the pool is closed.
define void @assist(ptr %pool, i64 %threads, i64 %me, i64 %patience) {
entry:
  %share = getelementptr %Pool, ptr %pool, i64 0, i32 2, i64 %me
  br label %spin
spin:
  %looks = phi i64 [ 0, %entry ], [ 0, %work ], [ %in_vain, %wait ]
  %idle = phi i64 [ 0, %entry ], [ 0, %work ], [ %still_idle, %wait ]
  %seen = load atomic i64, ptr %share monotonic, align 8
  %dealt = call i1 @holds_task(i64 %seen)
  br i1 %dealt, label %work, label %wait
work:
  call void @work(ptr %pool, i64 %threads, i64 %me)
  br label %spin
wait:
  %still_idle = call i64 @rest(i64 %idle)
  %program = load atomic ptr, ptr %pool monotonic, align 8
  %running = icmp ne ptr %program, null
  %one_more = add i64 %looks, 1
  %in_vain = select i1 %running, i64 0, i64 %one_more
  %patient = icmp ult i64 %in_vain, %patience
  %closed_address = getelementptr %Pool, ptr %pool, i64 0, i32 0, i32 2
  %closed = load atomic i64, ptr %closed_address monotonic, align 8
  %open = icmp eq i64 %closed, 0
  %staying = and i1 %patient, %open
  br i1 %staying, label %spin, label %done
done:
  ret void
}

; Only x86 has these.
define win64cc void @lead_for_windows(ptr %pool, i64 %threads, ptr %program) {
  call void @lead(ptr %pool, i64 %threads, ptr %program)
  ret void
}

define win64cc void @assist_for_windows(ptr %pool, i64 %threads, i64 %me, i64 %patience) {
  call void @assist(ptr %pool, i64 %threads, i64 %me, i64 %patience)
  ret void
}
